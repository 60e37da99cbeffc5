"""`prepare --raw`, and training from what it stores."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset import packing, raw
from alexnet_cupy.pipelines.dataset.examples import draw_photos
from tests.commands import ROOT, assert_same_run, finish, refusal, start, succeed, train_words
from tests.replicas.test_training import assert_same_training

SHARD = "train-00001.raw.h5"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    draw_photos(folder := tmp_path_factory.mktemp("photos"), 28, train=5, val=2)
    return folder


@pytest.fixture
def plain(photos, tmp_path, monkeypatch):
    """40 training images in three shards, and 16 for validation in one."""
    monkeypatch.setattr(packing, "IMAGES_PER_SHARD", 16)
    monkeypatch.setattr(raw, "CHUNK_BYTES", 5 * 28 * 28 * 3)
    succeed("prepare", "--imagenet", photos, "--out", tmp_path / "set", "--size", 28)
    return tmp_path / "set"


@pytest.fixture
def folder(plain):
    succeed("prepare", "--raw", "--out", plain)
    return plain


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_adds_files_and_changes_none(plain, photos, tmp_path):
    before = contents(plain)
    assert "The raw pixels take 131.7 kB" in succeed("prepare", "--raw", "--out", plain).stdout
    after = contents(plain)
    assert {name: after[name] for name in before} == before
    assert sorted(after.keys() - before.keys()) == [*(f"train-0000{n}.raw.h5" for n in range(3)), "val-00000.raw.h5"]

    lines = succeed("prepare", "--imagenet", photos, "--out", tmp_path / "at-once", "--size", 28, "--raw").stdout
    assert lines.index("raw pixels take") < lines.index("Prepared")
    assert contents(tmp_path / "at-once") == after


def test_the_pixels_are_the_decoded_jpegs(folder):
    split, rows = open_split(folder, "train"), np.random.default_rng(0).permutation(40)[:35]
    with h5py.File(folder / SHARD) as file:
        assert np.array_equal(file["pixels"][3], split.image(19))
    with ThreadPoolExecutor(2) as threads:
        read = raw.RawPixels(split, threads)
        for some in (rows[::2], rows, rows):  # unchecked, mixed, and mapped
            read(some, images := np.zeros((len(some), 28, 28, 3), np.uint8))
            assert np.array_equal(images, [split.image(row) for row in some])


def test_a_released_set_can_have_them(tmp_path):
    folder = shutil.copytree(ROOT / "tests/released/v1/prepared", tmp_path / "set")
    succeed("prepare", "--raw", "--out", folder)
    assert raw.has_raw([open_split(folder, name) for name in ("train", "val")])


def test_train_uses_them_unless_given_a_loader(folder, tmp_path):
    def train(name, *flags):
        return succeed(*train_words(folder, tmp_path / name, "--epochs", 2, *flags)).stderr

    assert "fed by Pillow. None of the 56 is cached" in train("pillow", "--no-cache", "--loader", "pillow")
    assert "fed by the set's raw pixels. None" in train("raw", "--no-cache")
    assert "fed by the set's raw pixels. The cache will hold 21 (37%)" in train("some", "--cache-gb", 5e-5)
    assert "fed by the set's raw pixels. The cache will hold all 56" in train("cached")
    assert "fed by DALI. None" in train("dali", "--no-cache", "--loader", "dali")
    for name in ("raw", "some", "cached", "dali"):
        assert_same_run(tmp_path / name, tmp_path / "pillow")

    status, log = finish(start(train_words(folder, tmp_path / "replicas", "--epochs", 2), ranks=2))
    assert (status, "fed by the set's raw pixels" in log) == (0, True)
    assert_same_training(tmp_path / "replicas", tmp_path / "pillow")


def test_an_unfinished_addition_is_passed_over_and_can_be_continued(folder, tmp_path):
    whole, kept = contents(folder), (folder / "train-00000.raw.h5").stat().st_mtime_ns
    (folder / SHARD).unlink()
    log = succeed(*train_words(folder, tmp_path / "run", "--steps", 1)).stderr
    assert (log.count("Only 3 of 4 shards"), "fed by Pillow" in log) == (1, True)
    succeed("prepare", "--raw", "--out", folder)
    assert (contents(folder), (folder / "train-00000.raw.h5").stat().st_mtime_ns) == (whole, kept)


def flip_a_bit(folder):
    with h5py.File(folder / SHARD, "r+") as file:
        file["pixels"][2, 5, 5, 0] ^= 1


@pytest.mark.parametrize(
    ("damage", "symptom"),
    [
        (flip_a_bit, "image 18 fails its checksum"),
        (lambda folder: os.truncate(folder / SHARD, 10_000), "truncated"),
        (lambda folder: shutil.copy(folder / "train-00000.raw.h5", folder / SHARD), "not made from train-00001.h5"),
    ],
)
def test_damage_is_named_with_a_remedy_that_works(damage, symptom, folder, tmp_path):
    damage(folder)
    words = train_words(folder, tmp_path / "run", "--epochs", 1, "--no-cache")
    message = refusal(*words)
    assert all(part in message for part in (f"{SHARD} is damaged", symptom, "Delete it", f"--raw --out {folder}"))
    (folder / SHARD).unlink()
    succeed("prepare", "--raw", "--out", folder)
    succeed(*words)


def test_too_little_room_is_refused_before_any_work(plain, photos, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    before = contents(plain)
    assert "would take 131.7 kB, and its disk" in refusal("prepare", "--raw", "--out", plain)
    assert contents(plain) == before
    assert "has 100.0 kB free" in refusal(
        "prepare", "--imagenet", photos, "--out", tmp_path / "new", "--size", 28, "--raw"
    )
    assert not list((tmp_path / "new").glob("*.h5"))


def test_the_jpegs_need_room_too(photos, tmp_path, monkeypatch):
    def words(name, *flags):
        return "prepare", "--imagenet", photos, "--out", tmp_path / name, "--size", 256, *flags

    def leave(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=int(free)))

    succeed(*words("first"))
    size = sum(path.stat().st_size for path in (tmp_path / "first").glob("*-*.h5"))
    leave(0.9 * size)
    assert "The prepared images need about" in refusal(*words("second"))
    assert not list((tmp_path / "second").glob("*.h5"))
    leave(56 * 256 * 256 * 3 + 0.9 * size)
    assert "or leave out --raw" in refusal(*words("second", "--raw"))
    leave(2 * size)  # which is less than their pixels take
    succeed(*words("second"))
    leave(0)
    succeed(*words("second"))


def test_alone_it_needs_a_finished_set_and_changes_no_setting(plain, tmp_path):
    assert "no prepared set" in refusal("prepare", "--raw", "--out", tmp_path / "nowhere")
    assert not (tmp_path / "nowhere").exists()
    assert "--size needs --imagenet" in refusal("prepare", "--raw", "--out", plain, "--size", 64)
