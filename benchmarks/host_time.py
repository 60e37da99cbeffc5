"""The CPU time that all the Python threads of `train` take for a step of `alexnet`: `python -m benchmarks.host_time`.

CUDA's calls and DALI's decoder are stubs. A stub is a callback into Python, whose cost is included, and DALI's inputs
are really fed. The driver's own time, validation and saving are not included.
"""

import gc
import logging
import threading
from contextlib import ExitStack
from math import prod
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp
from unittest import mock

import psutil

from alexnet_cupy.config import TrainConfig
from alexnet_cupy.pipelines.dataset import split as splits
from alexnet_cupy.pipelines.dataset.examples import FIGURES, synthetic_set
from alexnet_cupy.pipelines.dataset.raw import write_raw
from alexnet_cupy.pipelines.jobs.train import Caller, train
from alexnet_cupy.training.checkpointer import Checkpointer
from alexnet_cupy.training.loop import Trainer
from benchmarks.counts import BATCH_SIZE, without_trial
from tests import gpusim

SHARDS, PER_CLASS, EPOCHS = 157, 64, 10  # as many shards as ImageNet has
IMAGES, SIZE, CROP = SHARDS * PER_CLASS * len(FIGURES), 256, 224
COPIES, LAUNCHES = {"cudaMemcpyAsync", "cudaMemcpyPeerAsync"}, {"cudaGraphLaunch", "cuLaunchKernel"}
STUBS = frozenset({*COPIES, *LAUNCHES, "cudaEventRecord", "cudaEventSynchronize", "cudaStreamWaitEvent"})
CASES = {  # the GPUs, the share of the images that each holds, and the loader
    "one GPU, all cached": ([0], 2, "dali"),
    "one GPU, 29% cached": ([0], 0.29, "dali"),
    "two GPUs, all cached on each": ([0, 1], 2, "dali"),
    "two GPUs, 59% cached": ([0, 1], 0.295, "dali"),
    "two GPUs, none cached": ([0, 1], 0, "dali"),
    "two GPUs, 59% cached, raw pixels": ([0, 1], 0.295, None),
}


def repeated_shards():
    """Makes the training split look as long as `SHARDS` copies of its one shard."""
    read_manifest, shard_path = splits.read_manifest, splits.shard_path

    def longer(folder):
        manifest = read_manifest(folder)
        manifest.shards["train"] *= SHARDS
        return manifest

    return mock.patch.multiple(
        splits, read_manifest=longer, shard_path=lambda folder, split, _: shard_path(folder, split, 0)
    )


def without_decoder(machine):
    """DALI's CPU pipeline takes the real inputs, but only asks for their shapes."""
    from nvidia import dali

    class Output:
        def __init__(self, address, *shape):
            self.__cuda_array_interface__ = {"shape": shape, "typestr": "|u1", "data": (address, False)}

        def as_tensor(self):
            return self

    class InputsOnly(dali.Pipeline.real):
        def __init__(self, *, device_id, batch_size, **options):
            super().__init__(device_id=None, batch_size=batch_size, **options)
            self._address = machine.memory.allocate(prod((batch_size, SIZE, SIZE, 3)), device_id, False).address

        def set_outputs(self, photos, crops):
            super().set_outputs(photos.source.inputs[0].shape(), crops.source.inputs[1].shape())

        def share_outputs(self, stream=None):
            images = len(super().share_outputs()[0])
            return [Output(self._address, images, side, side, 3) for side in (SIZE, CROP)]

    return mock.patch.object(dali, "Pipeline", InputsOnly)


def python_seconds() -> float:
    ours = {thread.native_id for thread in threading.enumerate()}
    return sum(thread.user_time + thread.system_time for thread in psutil.Process().threads() if thread.id in ours)


def epoch_microseconds(machine, data: Path, gpus: list[int], share: float, loader: str | None) -> list[float]:
    """The time for a step, in each epoch."""
    gc.collect()
    machine.reset(trace_only=True, memory_bytes=80 << 30)
    times, train_epoch = [], Trainer._train

    def timed(*arguments) -> None:
        machine.hardware.stubbed, start = STUBS, python_seconds()
        train_epoch(*arguments)
        times.append(1e6 * (python_seconds() - start) * BATCH_SIZE / IMAGES)

    with ExitStack() as stack:
        for patch in (
            without_trial(),
            repeated_shards(),
            without_decoder(machine),
            mock.patch("alexnet_cupy.pipelines.feeds.dali_feed.grey_levels_apart", return_value=0),
            mock.patch.multiple(Checkpointer, save=mock.DEFAULT, keep_best=mock.DEFAULT),
            mock.patch.object(Trainer, "_train", timed),
        ):
            stack.enter_context(patch)
        flags = {"gpus": gpus, "loader": loader, "cache_gb": share * IMAGES * SIZE * SIZE * 3 / 1e9}
        train(TrainConfig(data, run=mkdtemp(dir=data.parent), epochs=EPOCHS, **flags), Caller())
    return times


if __name__ == "__main__":
    machine = gpusim.install()
    logging.disable()  # or it would warn that nothing is saved
    with TemporaryDirectory() as scratch:
        write_raw(data := synthetic_set(Path(scratch), SIZE, PER_CLASS, 1), 1, lambda *_: None)
        print(f"{'us a step':36}{'first epoch':>12}{'later':>8}")
        for title, case in CASES.items():
            first, *later = epoch_microseconds(machine, data, *case)
            print(f"{title:36}{first:12,.0f}{median(later):8,.0f} ({min(later):,.0f} to {max(later):,.0f})", flush=True)
