"""A kernel takes as long as its scarcest resource: issue slots, a pipe, a cache, DRAM, or warps to hide latency."""

from dataclasses import replace
from math import prod

import numpy as np

from alexnet_cupy.models.geometry import ceil_div, round_up
from benchmarks.estimate.cards import Card
from benchmarks.estimate.machine_code import MachineCode, compile_kernel
from benchmarks.estimate.profile import SECTOR_BYTES, Profile, profile_blocks
from benchmarks.estimate.threads import WARP
from benchmarks.estimate.timing import Timing, soft_maximum
from tests.gpusim.records import Launch, Record

SAMPLED_BLOCKS = 8
SCHEDULERS, REGISTERS_PER_SCHEDULER = 4, 16384  # of a multiprocessor
SHARPNESS = 4


def sample_profile(record: Record, card: Card) -> Profile:
    blocks = prod(record.detail.grid)
    sample = np.random.default_rng(0).choice(blocks, min(blocks, SAMPLED_BLOCKS), replace=False)
    profile = profile_blocks(record, card, sample.tolist())
    if record.name == "update":  # whose first blocks, for the biases, are too few to be sampled but are the slowest
        return replace(profile, longest_cycles=profile_blocks(record, card, [0]).cycles_alone)
    return profile


def kernel_time(launch: Launch, profile: Profile, card: Card, dram_bytes: int) -> Timing:
    code, counts = compile_kernel(launch.source, launch.name, card.architecture), profile.per_warp
    blocks, warps = prod(launch.grid), ceil_div(prod(launch.block), WARP)
    resident = _resident_blocks(code, warps, card)
    waves = blocks / (resident * card.multiprocessors)
    # One cycle for every warp that the busiest multiprocessor runs.
    cycle = ceil_div(blocks, card.multiprocessors) * warps / card.mhz
    busiest_pipe = max(counts["alu"], counts["imad"], counts["half"], counts["fma"] + counts["imad"] / 2)
    l2_bytes = SECTOR_BYTES * (counts["loaded"] + counts["stored"]) * warps * blocks

    compute = {
        "issue": counts["issue"] * cycle / SCHEDULERS,
        "alu": busiest_pipe * cycle / SCHEDULERS,
        "mufu": counts["mufu"] * cycle / SCHEDULERS,
        "l1": counts["l1"] * cycle,
    }
    # A kernel may skip its operands' padding, so no more comes from DRAM than passes through L2.
    memory = {"l2": l2_bytes / card.l2_rate, "dram": min(dram_bytes, l2_bytes) / card.dram_rate}
    latency = max(max(waves, 1) * profile.cycles_alone, profile.longest_cycles) / card.mhz
    body = soft_maximum([max(compute.values()) / card.pipe_share, max(memory.values()), latency], SHARPNESS)
    return Timing(
        card.launch_time,
        body,
        fill=min(1, max(waves, memory["dram"] / body)),
        limits=compute | memory | {"latency": latency},
        remark=f"{code.registers} registers, {resident * warps} warps resident, {counts['issue']:.0f} instructions",
    )


def _resident_blocks(code: MachineCode, warps: int, card: Card) -> int:
    warps_with_registers = SCHEDULERS * (REGISTERS_PER_SCHEDULER // (round_up(code.registers, 8) * WARP))
    return min(min(card.resident_warps, warps_with_registers) // warps, card.shared_bytes // max(code.shared_bytes, 1))
