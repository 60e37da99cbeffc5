"""What the streaming feeds ask of the host for a batch of 128, with a prepared set's files in memory.

python -m benchmarks.feed_host PREPARED      # of 256-pixel images, after `prepare --raw`
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import cycle
from statistics import median
from unittest import mock

import numpy as np
from nvidia import dali

from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset.decoding import DEFAULT_THREADS, read_ahead
from alexnet_cupy.pipelines.dataset.raw import RawPixels
from alexnet_cupy.pipelines.feeds import dali_feed
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan

BATCH_SIZE, ROUNDS, BATCHES = 128, 7, 100
MODEL = read_model("alexnet")


def milliseconds(clock, work, repeats: int) -> float:
    start = clock()
    for _ in range(repeats):
        work()
    return 1000 * (clock() - start) / repeats


def draws(split):
    whole_batches = len(split) // BATCH_SIZE * BATCH_SIZE
    return TrainingPlan(MODEL, whole_batches, BATCH_SIZE, 0, split.eigenvalues, split.eigenvectors).batch_plans()


class InputsOnly(dali.Pipeline):
    """Takes in all that the feed's graph does, but only asks each input for its shape."""

    def set_outputs(self, crops) -> None:
        decoded, *arguments = crops.source.inputs
        inputs = [*decoded.source.inputs, *arguments]
        assert len(inputs) == 5
        super().set_outputs(*(node.shape() for node in inputs))

    def run(self, stream):
        return super().run(stream)[:1]


def before_decoding(folder: str) -> tuple[float, float]:
    """CPU time of all threads: the plan, the reading and DALI's input. On an image's first use, and later."""
    split = open_split(folder, "train")
    with (
        ThreadPoolExecutor(DEFAULT_THREADS) as threads,
        closing(read_ahead(dali_feed.jpeg_batches(split, draws(split), MODEL.input, threads))) as jpegs,
        mock.patch.object(dali, "Pipeline", InputsOnly),
    ):
        take = partial(next, dali_feed.crop_batches(jpegs, MODEL.input.crop, CpuDevice(), BATCH_SIZE, 1, 0))
        take()
        first = milliseconds(time.process_time, take, min(len(split) // BATCH_SIZE - 8, BATCHES))
        for _ in range(len(split) // BATCH_SIZE):
            take()
        return first, median(milliseconds(time.process_time, take, BATCHES) for _ in range(ROUNDS))


def gathering(folder: str) -> tuple[float, float]:
    """Time on one thread to gather a batch of raw images, and to copy as many bytes that lie together."""
    split = open_split(folder, "train")
    batches, batch_shape = len(split) // BATCH_SIZE, (BATCH_SIZE, split.size, split.size, 3)
    # Both go round as many buffers as training does, so that neither finds its memory in a cache.
    sources, targets = (cycle(np.ones((12, *batch_shape), np.uint8)) for _ in range(2))
    with ThreadPoolExecutor(1) as thread:
        read, plan = RawPixels(split, thread), draws(split)
        works = (lambda: read(next(plan).rows, next(targets)), lambda: np.copyto(next(targets), next(sources)))
        milliseconds(time.perf_counter, works[0], 2 * batches)
        rounds = [[milliseconds(time.perf_counter, work, BATCHES) for work in works] for _ in range(ROUNDS)]
    return tuple(map(median, zip(*rounds, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prepared")
    folder = parser.parse_args().prepared
    print("Before decoding: {:.2f} ms of CPU a batch on first use, and {:.2f} later.".format(*before_decoding(folder)))
    gather, copy = gathering(folder)
    print(f"Gathering raw pixels: {gather:.2f} ms a batch, {copy / gather:.0%} of the speed of a copy ({copy:.2f} ms).")
