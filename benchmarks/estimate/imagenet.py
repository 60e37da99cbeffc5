"""The paper's whole run: each step takes as long as the slowest of the GPUs, the decoders and the host."""

from dataclasses import replace
from math import inf

from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.network.step_params import STEPS_AHEAD_OF_A_GPU
from alexnet_cupy.pipelines.feeds.cache import cache_sizes, usable_bytes
from alexnet_cupy.pipelines.feeds.loaders import dali_bytes
from alexnet_cupy.pipelines.jobs.forecast import run_seconds
from alexnet_cupy.published import TRAIN_IMAGES, VAL_IMAGES
from benchmarks.counts import BATCH_SIZE, count_step
from benchmarks.estimate.cards import Card
from benchmarks.estimate.step_time import StepModel
from benchmarks.estimate.trace import trace_fed_steps, trace_step

IMAGES = TRAIN_IMAGES, VAL_IMAGES
DECODER_RATE = 19_000 / 1e6
"""For each GPU. It is the pass mark of DALI's own test of the H100's decoder, on larger photos than ours."""
CONTEXT_BYTES = 1.5e9
"""Assumed for the driver, cuBLAS and DALI's decoders."""
HOST_STEP, HOST_IMAGE, HOST_FIRST_USE = 600, 6, 30
"""Python's time for a step, for each decoded image, and for reading it once: `benchmarks.host_time` on a busy core."""
FEW_STEPS, MORE_STEPS = 2, 5


def estimate_run(machine, card: Card) -> dict:
    model = read_model("alexnet")
    free = card.memory_bytes - CONTEXT_BYTES - count_step(machine, list(range(card.count)), card.precision).buffer_bytes
    budget = usable_bytes(free, False, dali_bytes(model.input, BATCH_SIZE, STEPS_AHEAD_OF_A_GPU))
    sizes, _ = cache_sizes(IMAGES, [budget // (model.input.size**2 * 3)] * card.count)
    held, val_held = (sum(own) / images for own, images in zip(sizes, IMAGES, strict=True))

    later, validation = _limits(machine, card, held, "train"), _limits(machine, card, val_held, "infer")
    first_use = _decoding(card, held=0, host_image=HOST_IMAGE + HOST_FIRST_USE)
    first, first_validation = later | first_use, validation | first_use
    steps, val_steps = (ceil_div(images, BATCH_SIZE) for images in IMAGES)
    val_time, first_val_time = (val_steps * max(limits.values()) for limits in (validation, first_validation))
    first_time, later_time = steps * max(first.values()) + first_val_time - val_time, steps * max(later.values())

    limit = max(later, key=later.get)
    if limit == "step":  # it waits for its crossings, so it is always slower than the link alone
        unhindered = StepModel(trace_step(machine, card), card).microseconds(replace(card, link_rate=inf))
        limit = "link" if later["link"] > unhindered else "step"
    return {
        "minutes": run_seconds(model.training.epochs, first_time / 1e6, later_time / 1e6, val_time / 1e6) / 60,
        "limit": limit,
        "cached_images": sum(map(sum, sizes)),
        "later_step_microseconds": later,
        "first_epoch_seconds": first_time / 1e6,
        "validation_seconds": val_time / 1e6,
    }


def _limits(machine, card: Card, held: float, method: str) -> dict[str, float]:
    """The microseconds that each part needs for a batch. The step includes gathering the crops, and waits for them."""
    records, ends = trace_fed_steps(machine, card, held, method, MORE_STEPS)
    whole = StepModel(records, card)
    # A batch's crops cross during the step before, so only the difference shows the steady state.
    step = whole.microseconds(card) - whole.microseconds(card, first=ends[FEW_STEPS - 1])
    link = max(sum(r.detail.size for r in records if r.gpu == gpu and r.crosses) for gpu in range(card.count))
    times = {"step": step / (MORE_STEPS - FEW_STEPS), "link": link / MORE_STEPS / card.link_rate}
    return times | _decoding(card, held, HOST_IMAGE)


def _decoding(card: Card, held: float, host_image: float) -> dict[str, float]:
    decoded = BATCH_SIZE * (1 - held)
    return {"decoder": decoded / card.count / DECODER_RATE, "host": HOST_STEP + decoded * host_image}
