"""The cache may hold none of a set, some or all of it. That changes how much is decoded, and nothing else."""

import gc
import re
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.config import LoaderOptions
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.feeds import cache, loaders
from alexnet_cupy.pipelines.feeds.cache import ImageCache, cache_sizes
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan
from tests.commands import assert_same_run, finish, refusal, start, succeed, train_words
from tests.nets import TINY, build

IMAGE_BYTES = 28 * 28 * 3


def room_for(images):
    return "--cache-gb", (images + 0.5) * IMAGE_BYTES / 1e9


def plans(images, batch_size, labels=None):
    return TrainingPlan(TINY, images, batch_size, 0, np.ones(3), np.eye(3), labels).batch_plans()


@pytest.mark.parametrize(
    ("ids", "loader", "flags"),
    [
        ([0, 1], "dali", ()),
        ([0, 1], "pillow", ("--balance", "--precision", "fp16")),
        ([0, 0], "dali", ("--freeze", "conv3")),
        ([1], "dali", ()),
    ],
)
def test_a_run_ends_with_the_same_bits(ids, loader, flags, tiny_set, tiny_run, tmp_path, machine):
    flags += ("--init", tiny_run / "last.h5") * ("--freeze" in flags)

    def train(name, images, *more):
        words = ("--gpus", *ids, "--loader", loader, "--epochs", 3, "--batch-size", 6, *flags, *more)
        return succeed(*train_words(tiny_set, tmp_path / name, *words, *room_for(images))).stderr

    assert "None of the 56 is cached" in train("none", 0)
    assert re.search(r"will hold \d+ \(\d+%\) of the 56", train("some", 19))
    assert ("will hold all 56, each on one GPU" in train("divided", 28)) == (ids == [0, 1])
    assert "will hold all 56." in train("all", 112)
    for images, steps in ((112, 4), (0, 9), (23, 17)):
        train("resumed", images, "--steps", steps)
    train("resumed", 28)
    for name in ("some", "divided", "all", "resumed"):
        assert_same_run(tmp_path / name, tmp_path / "none")


@pytest.mark.parametrize("rooms", [(30, 30), (45, 3), (0, 20), (50, 50), (60,)])
def test_an_image_is_decoded_again_only_if_there_was_no_room(rooms):
    images = ImageCache(np.zeros(100, np.int32), [np.empty(room) for room in rooms], len(rooms) > 1)
    routes = list(map(images.route, islice(plans(100, 16), 3 * 7)))
    requests = [request for route in routes for request in route.requests]
    decodes = Counter(np.concatenate([rows for each in requests for rows in (each.kept, each.passing)]).tolist())
    assert Counter(decodes.values()) == +Counter({1: sum(rooms), 3: 100 - sum(rooms)})
    assert all(np.ptp([len(request.passing) for request in route.requests]) <= 1 for route in routes)


def test_an_image_that_a_batch_shows_twice_is_kept_once():
    labels = np.int32([0] * 30 + [1] * 2)
    route = ImageCache(labels, [np.empty(16)] * 2, True).route(plan := next(plans(32, 16, labels)))
    assert sorted(np.concatenate([request.kept for request in route.requests])) == sorted(set(plan.rows))
    assert len(set(plan.rows)) < 16


def test_sizes():
    assert cache_sizes([90, 10], [100, 200]) == ([[90, 90], [10, 10]], False)
    assert cache_sizes([90, 10], [99, 200]) == ([[45, 45], [5, 5]], True)
    assert cache_sizes([90, 10], [2, 70]) == ([[0, 62], [2, 8]], True)
    assert cache_sizes([90, 10], [30]) == ([[20], [10]], False)


@pytest.mark.parametrize(("room", "crops_crossing"), [(0, 16), (8, 16), (40, 0)])
def test_only_crops_are_sent_as_bytes(room, crops_crossing, tiny_set, machine):
    split, network = open_split(tiny_set, "train"), build(TINY, choose_devices([0, 1]), batch_size=16, classes=8)
    options, sampling = LoaderOptions(cache_gb=room_for(room)[1]), loaders.Sampling(split, plans(32, 16), 32)
    with loaders.open_feeds("pillow", options, network.input_stage, [sampling]) as (batches,):
        for batch in islice(batches, 2):
            network.infer(batch)
        network.collect(everything=True)
        machine.reset_counts()
        network.input_stage.load(batch := next(batches))
    assert machine.crossed_bytes == crops_crossing * 24 * 24 * 3
    assert {share.crops.shape[1:] for share in batch.shares} == {(24, 24, 3)}
    assert not any(len(share.photos) for share in batch.shares)


def test_by_default_it_takes_most_of_a_gpu_and_half_of_the_hosts_memory(machine, monkeypatch):
    def shares(ids, loader="pillow", ranks=1):
        stage = build(TINY, choose_devices(ids, cpu=not ids)).input_stage
        gc.collect()
        budgets = loaders.cache_budgets(loader, LoaderOptions(), stage, ranks)
        return [budget / device.free_bytes() for budget, device in zip(budgets, stage.devices, strict=True)]

    assert shares([0, 1], ranks=4) == pytest.approx([0.93, 0.93], abs=0.01)
    assert shares([0, 0]) == pytest.approx([0.467, 0.467], abs=0.01)
    assert shares([0], "dali") < shares([0])
    machine.hardware.is_integrated = True
    assert shares([0]) == pytest.approx([0.5])
    monkeypatch.setattr(CpuDevice, "free_bytes", lambda _: 10**9)
    assert (shares([]), shares([], ranks=4)) == ([0.5], [0.125])


def test_if_the_memory_cannot_be_had_the_cache_is_smaller(tiny_set, tmp_path, machine, monkeypatch):
    allocate = cache.allocate_caches

    def after_another_program(*arguments):
        machine.hardware.memory_bytes = machine.memory.used(0) + 20 * IMAGE_BYTES
        arrays = allocate(*arguments)
        machine.hardware.memory_bytes = 16 << 30
        return arrays

    monkeypatch.setattr(loaders, "allocate_caches", after_another_program)
    log = succeed(*train_words(tiny_set, tmp_path, "--gpus", 0, "--epochs", 2)).stderr
    assert "The cache will hold 17 (30%) of the 56." in log


@pytest.mark.parametrize("loader", ["dali", "pillow"])
def test_closed_feeds_hold_no_memory(loader, tiny_set, machine):
    """Or a program's next step might find the GPU full, until the garbage collector runs."""
    split, network = open_split(tiny_set, "train"), build(TINY, choose_devices([0, 1]), batch_size=16, classes=8)
    options, sampling = LoaderOptions(cache_gb=room_for(9)[1]), loaders.Sampling(split, plans(40, 16), 40)
    gc.collect()
    before = machine.memory.used(0)
    with loaders.open_feeds(loader, options, network.input_stage, [sampling]) as (batches,):
        network.infer(next(batches))
        assert machine.memory.used(0) >= before + 9 * IMAGE_BYTES
    assert machine.memory.used(0) == before


def test_also_under_a_limit_on_the_address_space(tiny_set, tmp_path, monkeypatch):
    def empty(device, shape, dtype=None):
        if shape[1:] == (28, 28, 3) and shape[0] > 20:
            raise MemoryError
        return device.zeros(shape, dtype)

    monkeypatch.setattr(CpuDevice, "empty", empty)
    assert "The cache will hold 31 (55%)" in succeed(*train_words(tiny_set, tmp_path, "--steps", 1)).stderr


def test_replicas_hold_a_part_too(tiny_set, tmp_path):
    for name, room in (("none", 0), ("some", 20)):
        status, log = finish(start(train_words(tiny_set, tmp_path / name, "--epochs", 3, *room_for(room)), ranks=2))
        assert (status, "The cache will hold 20 (" in log) == (0, name == "some")
    assert_same_run(tmp_path / "some", tmp_path / "none")


@pytest.mark.parametrize("size", [-1, "nan", "lots"])
def test_a_size_that_is_none_is_refused(size, tiny_set, tmp_path):
    assert "--cache-gb" in refusal(*train_words(tiny_set, tmp_path, "--cache-gb", size))
