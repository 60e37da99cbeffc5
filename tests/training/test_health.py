import ctypes
import gc
import threading
from math import inf, log

import numpy as np
import psutil
import pytest

from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from alexnet_cupy.system import quote
from alexnet_cupy.training import checkpointer
from alexnet_cupy.training.checkpointer import Checkpointer
from alexnet_cupy.training.health import LossMonitor
from tests.commands import finish, start, succeed, train_words
from tests.marks import posix_only

DRAWS_CURVES = True

FLAT_MODEL = """
input = { size = 16, crop = 12, scale = 0.01 }
layers = [{ type = "dense", name = "fc", activation = "none" }]
"""


def test_a_loss_at_chance_is_warned_of_once(tiny_set, tmp_path):
    (dead := tmp_path / "dead.toml").write_text(
        'input = { size = 28, crop = 8 }\nlayers = [{ type = "dense", name = "a", units = 8, bias = -1e6 },'
        '{ type = "dense", name = "b", activation = "none" }]'
    )
    flags = ("--model", dead, "--batch-size", 1, "--epochs", 7, "--lr", 1e-3)
    status, warnings = finish(start(train_words(tiny_set, tmp_path, *flags)))
    assert (status, warnings.count("no better than guessing (2.08)")) == (0, 1)
    assert "After 216 steps" in warnings
    assert f"`alexnet-cupy show health --weights {quote(str(tmp_path))}`" in warnings


def test_a_falling_loss_is_not(caplog):
    monitor = LossMonitor(np.arange(10, dtype=np.int32))
    for step in range(1, 1000):
        monitor.add(step, log(10) - max(step - 100, 0) / 1000)
    assert not caplog.text


@pytest.mark.parametrize(("place", "loader"), [("cpu", "pillow"), ("gpu", "dali")])
@posix_only
def test_memory_files_and_threads_stay_flat(place, loader, tmp_path, request, monkeypatch):
    ids = request.getfixturevalue("gpus")[:1] if place == "gpu" else []
    (model := tmp_path / "flat.toml").write_text(FLAT_MODEL, encoding="utf-8")
    process, samples, checkpointers = psutil.Process(), [], []
    latest, train = Checkpointer.latest, Network.train
    monkeypatch.setattr(checkpointer, "TIME_SHARE", inf)  # every epoch is saved and drawn
    monkeypatch.setattr(Checkpointer, "latest", lambda self: checkpointers.append(self) or latest(self))

    def train_and_sample(network, batch, step, *more):
        train(network, batch, step, *more)
        if step % 500 == 400:
            checkpointers[0].wait()  # a checkpoint on its way to the disk is no leak
            while gc.collect():  # a figure takes more than one pass
                pass
            ctypes.CDLL(None).malloc_trim(0)  # or a leak could hide in memory that was freed earlier
            samples.append(
                (process.memory_info().rss, len(gc.get_objects()), process.num_fds(), threading.active_count())
            )

    data = synthetic_set(tmp_path, size=16, train=125, val=1)
    monkeypatch.setattr(Network, "train", train_and_sample)
    threads_before = threading.active_count()
    flags = f"--epochs 6 --batch-size 2 --lr 1e-4 --loader {loader} --workers 1 --no-cache".split()
    succeed(*train_words(data, tmp_path / "run", "--model", model, *flags, *(["--gpus", *ids] if ids else [])))

    assert len(samples) == 6
    memory, objects, files, threads = np.min(samples[4:], axis=0) - np.max(samples[1:3], axis=0)
    assert memory < 10e6
    assert objects < 500
    assert files <= 0
    assert threads <= 0
    assert threading.active_count() <= threads_before + 1  # the CPU backend keeps its pool
