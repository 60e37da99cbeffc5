"""Runs a few blocks of a kernel's machine code, and counts what each warp asks of the card."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from alexnet_cupy.models.geometry import ceil_div
from benchmarks.estimate.cards import Card
from benchmarks.estimate.integers import Arithmetic
from benchmarks.estimate.machine_code import INSTRUCTION_BYTES, Instruction, compile_kernel
from benchmarks.estimate.threads import WARP, Threads, by_warp, register_name
from tests.gpusim.records import Record

SECTOR_BYTES, BANKS = 32, 32
ALWAYS_CACHED_BYTES = 16384
ARITHMETIC_CYCLES, SLOW_CYCLES, SHARED_CYCLES, L1_CYCLES = 4, 20, 25, 33  # until the result can be used

_ALU = {"FSEL", "FSETP", "FSET", "FMNMX", "ISETP", "IMNMX", "VIMNMX", "VIMNMX3", "VIADDMNMX", "HMNMX2", "SEL", "LOP3"}
_ALU |= {"PLOP3", "PRMT", "SHF", "LEA", "IADD3", "MOV", "CS2R", "P2R", "R2P", "IABS", "SGXT", "BMSK", "F2FP", "I2FP"}
_SLOW = {"MUFU", "I2F", "F2I", "F2F", "POPC", "FLO"}
# A CALL is division's slow path, which real data do not take.
_CONTROL = {"BRA", "EXIT", "BSSY", "BSYNC", "BREAK", "BAR", "NOP", "CALL", "RET", "WARPSYNC", "BMOV", "YIELD", "DEPBAR"}
_LOADS, _STORES = {"LDG", "LDS"}, {"STG", "STS"}
_WIDTHS = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


@dataclass(frozen=True)
class Profile:
    per_warp: dict[str, float]
    """Instructions issued, each pipe's cycles, L1's passes, and the sectors loaded and stored through L2."""
    cycles_alone: float
    """A warp's time with the card to itself."""
    loaded: set[int]
    """The operands, by their numbers, that were read."""
    reach: dict[int, int]
    """For each operand, the end of its furthest access."""
    longest_cycles: float = 0


def profile_blocks(record: Record, card: Card, blocks: list[int]) -> Profile:
    return _Run(record, card, blocks).profile()


class _Run:
    def __init__(self, record: Record, card: Card, blocks: list[int]) -> None:
        launch = record.detail
        self.name, self.regions, self.card = record.name, record.regions, card
        self.code = compile_kernel(launch.source, launch.name, card.architecture).instructions
        self.threads = Threads(launch, blocks, card.architecture)
        self.next = np.where(self.threads.exists, 0, len(self.code))
        self.clocks = np.zeros(len(self.next) // WARP)
        self.ready_at = {}
        self.counts, self.reach, self.loaded = Counter(), Counter(), set()
        self.sectors_of_warp, self.sectors_of_block = defaultdict(set), defaultdict(set)

    def profile(self) -> Profile:
        threads = self.threads
        # The threads that are furthest behind go first, so that a warp joins up again after a branch.
        while (place := self.next.min()) < len(self.code):
            instruction, here = self.code[place], self.next == place
            threads.active = here & (threads.read(instruction.guard or "PT") == 1)
            self.next = self.next + here
            latency = ARITHMETIC_CYCLES
            if instruction.name in _CONTROL:
                self._branch(instruction)
            elif instruction.name in _LOADS | _STORES:
                latency = self._access(instruction)
            else:
                Arithmetic(instruction, threads).run()
            self._account(instruction, by_warp(here), latency)
        self.counts["loaded"] = sum(map(len, self.sectors_of_block.values()))
        per_warp = Counter({name: count / len(self.clocks) for name, count in self.counts.items()})
        return Profile(per_warp, float(self.clocks.mean()), self.loaded, self.reach)

    def _branch(self, instruction: Instruction) -> None:
        _, name, modifiers, operands = instruction
        taken = self.threads.active
        if name == "EXIT":
            self.next = np.where(taken, len(self.code), self.next)
        elif name == "BRA" and "DIV" not in modifiers:  # that one is for a warp that has diverged
            if len(operands) > 1 and "CONV" not in modifiers:
                taken = taken & (self.threads.read(operands[0]) == 1)
            self.next = np.where(taken, int(operands[-1], 16) // INSTRUCTION_BYTES, self.next)

    def _account(self, instruction: Instruction, issued, latency) -> None:
        """Each warp's clock waits for the instruction's inputs, and its results are ready `latency` later."""
        _, name, modifiers, operands = instruction
        pipe, cycles = _pipe(instruction, self.card)
        self.counts["issue"] += int(issued.sum())
        self.counts[pipe] += int(issued.sum()) * cycles
        latency = SLOW_CYCLES if name in _SLOW else SHARED_CYCLES if name in ("LDS", "SHFL") else latency

        has_result = name not in _CONTROL | _STORES
        for register in re.findall(r"\b[RP]\d+", " ".join(operands[has_result:])):
            self.clocks = np.where(issued, np.maximum(self.clocks, self.ready_at.get(register, 0)), self.clocks)
        self.clocks = self.clocks + issued * min(cycles, 2)
        for word in range(_words(modifiers) if has_result else 0):
            if register := register_name(operands[0], word):
                self.ready_at[register] = np.where(issued, self.clocks + latency, self.ready_at.get(register, 0))

    def _access(self, instruction: Instruction):
        """Returns each warp's latency."""
        _, name, modifiers, operands = instruction
        is_load, is_global, width = name in _LOADS, name.endswith("G"), _width(modifiers)
        addresses = self._addresses(operands[1 if is_load else 0], is_global)
        latencies = np.full(len(self.clocks), L1_CYCLES)
        for warp in np.flatnonzero(by_warp(self.threads.active)):
            lanes = slice(WARP * warp, WARP * (warp + 1))
            own = addresses[lanes][self.threads.active[lanes]]
            words = np.unique(own[:, None] // 4 + np.arange(_words(modifiers)))
            passes = int(np.bincount(words % BANKS).max())
            if is_global:
                sectors, numbers = set((own // SECTOR_BYTES).tolist()), self._operands_at(own, width)
                passes = max(passes, ceil_div(len({sector // 4 for sector in sectors}), 4))  # four cache lines a pass
                if is_load:
                    if sectors - self.sectors_of_warp[warp] and self.regions[numbers[0]].size > ALWAYS_CACHED_BYTES:
                        latencies[warp] = self.card.miss_cycles
                    self.sectors_of_warp[warp] |= sectors
                    self.sectors_of_block[warp // self.threads.warps_per_block] |= sectors
                    self.loaded.update(numbers)
                else:
                    self.counts["stored"] += len(sectors)
            self.counts["l1"] += passes
        for word in range(_words(modifiers) if is_load else 0):
            values = self._contents(addresses + 4 * word) if is_global and width >= 4 else self.threads.zero
            self.threads.write(operands[0], values, word)
        return latencies

    def _addresses(self, operand: str, is_global: bool):
        """From the likes of `desc[UR4][R2.64+0x10]` and `[R7.X4]`."""
        total = self.threads.zero
        for term in re.search(r"\[([^\[\]]*)\]$", operand)[1].split("+"):
            name, _, suffix = term.partition(".")
            if "0x" in name:
                total = total + int(name, 16)
                continue
            high = self.threads.read(name, 1) << 32 if is_global and suffix != "U32" else 0
            total = total + self.threads.read(name) * (int(suffix[1:]) if suffix.startswith("X") else 1) + high
        return total

    def _operands_at(self, addresses, width: int) -> list[int]:
        """A stray address is a fault of the kernel, or of this interpreter."""
        numbers = []
        for number, (start, size, _, _) in enumerate(self.regions):
            if (inside := (start <= addresses) & (addresses + width <= start + size)).any():
                self.reach[number] = max(self.reach[number], int(addresses[inside].max()) + width - start)
                numbers.append(number)
                addresses = addresses[~inside]
                if not len(addresses):
                    return numbers
        raise IndexError(f"{self.name} reaches outside its operands")

    def _contents(self, addresses):
        """Only small operands are known. The rest read as zero."""
        values = self.threads.zero
        for start, size, _, content in self.regions:
            if content and size >= 4:
                words, places = np.frombuffer(content, np.uint32, size // 4), (addresses - start) // 4
                values = np.where((places >= 0) & (places < len(words)), words.take(places, mode="clip"), values)
        return values


def _pipe(instruction: Instruction, card: Card) -> tuple[str, int]:
    """The unit that executes it, and the cycles for which a warp holds that unit."""
    name = instruction.name
    if name in _SLOW:
        return "mufu", 8
    if name in _ALU:
        return "alu", 2
    if name == "IMAD":
        return "fma" if card.is_turing else "imad", 4 if {"WIDE", "HI"} & {*instruction.modifiers} else 2
    if name in ("FADD", "FMUL", "FFMA"):
        return "fma", 2 if card.is_turing else 1
    if name.startswith("H"):
        return "half" if card.is_turing else "imad", 2
    return "l1" if name == "SHFL" else "other", 1


def _width(modifiers: list[str]) -> int:
    return next((_WIDTHS[modifier] for modifier in modifiers if modifier in _WIDTHS), 4)


def _words(modifiers: list[str]) -> int:
    return max(_width(modifiers) // 4, 1)
