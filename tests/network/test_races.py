"""The race checker is silent on a real run, and no wait in that run is spare."""

import gc
import shutil

import pytest

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.training.checkpointer import Checkpointer
from tests.commands import metrics, run, train_words
from tests.nets import CLASSES, TINY, build, random_batch
from tests.zoo import LATE_MEETING, ZOO

DALI, UPLOADED, CACHED = ("--loader", "dali", "--no-cache"), ("--loader", "pillow", "--no-cache"), ()
SOME_CACHED = ("--loader", "dali", "--cache-gb", 3e-5)  # 12 images on each card

RUNS = {
    "two cards, DALI": ([0, 1], "bf16", DALI, {}),
    "two cards, some cached": ([0, 1], "bf16", SOME_CACHED, {}),
    "two cards, uploads, fp16": ([0, 1], "fp16", UPLOADED, {}),
    "two cards, through the host": ([0, 1], "bf16", CACHED, {"corrupts_peer_copies": True}),
    "two cards, crops through the host": ([0, 1], "bf16", SOME_CACHED, {"corrupts_peer_copies": True}),
    "one card, DALI": ([0], "bf16", DALI, {}),
    "one card twice": ([0, 0], "bf16", CACHED, {}),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_needs_exactly_its_waits(name, machine, tiny_set, tmp_path, monkeypatch):
    ids, precision, feed, hardware = RUNS[name]
    monkeypatch.setattr(Checkpointer, "_draw_curves", lambda *_, **__: None)

    words = train_words(tiny_set, tmp_path / "run", "--gpus", *ids, "--precision", precision, *feed)

    def train(ignored_wait):
        """Three steps, a validation of two batches and a save."""
        gc.collect(1)
        machine.reset(ignored_wait=ignored_wait, **hardware)
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return run(*words, "--epochs", 1, "--batch-size", 14)

    assert (train(None).exit_code, machine.faults) == (0, [])
    assert [(line["epoch"], line["step"]) for line in metrics(tmp_path / "run")] == [(1, 3)]
    assert (tmp_path / "run/best.h5").exists()
    waits, spare = len(machine.waits), []
    assert waits >= 7
    for wait in range(waits):
        if (result := train(wait)).exit_code:  # a host that reads its scores too early finds NaNs
            assert "not finite" in result.stderr
        elif not any(fault.startswith("race") for fault in machine.faults):
            spare.append(wait)
    machine.reset()
    assert not spare


@pytest.mark.parametrize("name", [name for name in ZOO if ZOO[name].columns == 2])
def test_other_shapes_of_network_have_no_race(name, machine):
    machine.hardware.trace_only = True
    network, batch = (build(ZOO[name], choose_devices([0, 1], precision="fp32")), random_batch(ZOO[name], CLASSES, 4))
    for training in (True, True, False, False, False, True, False):
        network.train(batch, 0, 0.01) if training else network.infer(batch)
    network.collect(everything=True)
    assert not machine.faults


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("frozen", range(1, 5))
def test_freezing_opens_no_race(frozen, precision, machine):
    machine.hardware.trace_only = True
    names, batch = ["conv1", "conv2", "conv3", "fc6"][:frozen], random_batch(TINY, CLASSES, 4)
    network = build(TINY, choose_devices([0, 1], precision=precision), frozen=names)
    for training in (True, True, True, False, False, True):
        network.train(batch, 0, 0.01) if training else network.infer(batch)
    network.collect(everything=True)
    assert not machine.faults


def test_with_no_gradient_to_wait_for_the_second_column_is_held_back(machine):
    network = build(LATE_MEETING, choose_devices([0, 1], precision="fp32"), frozen=["layer0", "layer1"])
    for step in range(3):
        network.train(random_batch(LATE_MEETING, CLASSES, 4), step, 0.01)
    network.collect(everything=True)
    assert not machine.faults


def test_columns_that_meet_late_need_a_wait_between_validation_batches(machine):
    def races(ignored_wait):
        machine.reset(ignored_wait=ignored_wait)
        network = build(LATE_MEETING, choose_devices([0, 1], precision="fp32"), learning=False)
        for _ in range(3):
            network.infer(random_batch(LATE_MEETING, CLASSES, 4))
        return list(machine.faults)

    assert not races(None)
    assert all(races(wait) for wait in range(len(machine.waits)))
    machine.reset()
