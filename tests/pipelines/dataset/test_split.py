"""Reading a prepared set, and refusing one that is not what it should be."""

import errno
import mmap
import os
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import h5py
import numpy as np
import psutil
import pytest

from alexnet_cupy import AlexNetError, system
from alexnet_cupy.files import hdf5
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset import packing, records
from alexnet_cupy.pipelines.dataset.prepare import prepare
from tests.marks import posix_only
from tests.pipelines.photos import WNIDS, class_of, sorted_val, train_tree, write_tree

INDEX, SHARD = "index.h5", "train-00001.h5"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Twelve training images, in three shards."""
    folder = tmp_path_factory.mktemp("packed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "IMAGES_PER_SHARD", 5)
        prepare(write_tree(folder / "source", {"train": train_tree(4), "val": sorted_val()}), folder / "set", 16)
    return folder / "set"


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "set")


def test_a_split_reads_across_its_shards(original):
    train = open_split(str(original), "train")
    assert (len(train), train.size, train.classes) == (12, 16, WNIDS)
    assert train.names == [f"{wnid}_{i}.JPEG" for wnid in WNIDS for i in range(4)]
    assert train.labels.dtype == np.int32
    assert [class_of(train.image(i)) for i in np.arange(12)] == train.labels.tolist() == sorted([0, 1, 2] * 4)
    assert (train.image(0).shape, train.image(0).dtype) == ((16, 16, 3), np.uint8)
    assert train.jpeg(-1) == train.jpeg(11)
    with pytest.raises(IndexError):
        train.image(12)


@posix_only
def test_threads_share_a_bounded_number_of_open_files(folder, monkeypatch):
    def open_shards():
        return [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]

    monkeypatch.setattr(records, "MAX_OPEN_FILES", 2)
    train = open_split(folder, "train")
    jpegs = [train.jpeg(i) for i in range(12)]
    order = np.random.default_rng(0).integers(12, size=2000)
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(train.jpeg, order)) == [jpegs[i] for i in order]
    assert len(open_shards()) == 2
    del train
    assert not open_shards()


def test_a_damaged_image_is_named_and_spoils_no_other(folder):
    jpeg = open_split(folder, "train").jpeg(6)
    data = bytearray((folder / SHARD).read_bytes())
    data[data.index(jpeg) + len(jpeg) - 9] ^= 1
    (folder / SHARD).write_bytes(data)
    train = open_split(folder, "train")
    with pytest.raises(AlexNetError, match=rf"{SHARD} is damaged: image 6 \({WNIDS[1]}_2.JPEG\)"):
        train.jpeg(6)
    assert class_of(train.image(7)) == 1


@posix_only
def test_training_checks_an_image_once_and_then_maps_it(folder, monkeypatch):
    train, checked, crc32 = open_split(folder, "train"), [], zlib.crc32
    jpegs, rows = [train.jpeg(i) for i in range(12)], np.array([11, 0, 6, 5])
    monkeypatch.setattr(zlib, "crc32", lambda data: checked.append(data) or crc32(data))
    with ThreadPoolExecutor(2) as threads:
        for some in (rows[:2], rows, rows):
            assert train.jpegs(some, threads)() == [jpegs[row] for row in some]
        assert len(checked) == 4
        monkeypatch.setattr(records, "STRAY_PAGE_FAULTS", -1)  # as for a set that outgrows memory
        assert train.jpegs(rows, threads)() == [jpegs[row] for row in rows]

        os.truncate(folder / SHARD, 100)
        with pytest.raises(AlexNetError, match=f"{SHARD} is damaged: image 6 .*cut short"):
            train.jpegs(rows, threads)


@posix_only
def test_where_files_cannot_be_mapped_they_are_read(folder, monkeypatch):
    monkeypatch.setattr(mmap, "mmap", mock.Mock(side_effect=OSError(errno.ENODEV, "No such device")))
    train, rows = open_split(folder, "train"), np.arange(12)
    with ThreadPoolExecutor(2) as threads:
        for _ in range(3):
            assert train.jpegs(rows, threads)() == [train.jpeg(row) for row in rows]
    assert mmap.mmap.call_count == 1


def test_a_page_that_cannot_be_read_is_an_error_and_no_crash(tmp_path):
    if sys.platform != "linux" or tuple(map(int, os.uname().release.split(".")[:2])) < (5, 14):
        pytest.skip("needs Linux 5.14")
    (tmp_path / "file").write_bytes(bytes(200_000))
    opened = system.SharedFile(tmp_path / "file")
    assert opened.map.load(100_000, 150_000)
    os.truncate(tmp_path / "file", 100)
    assert not opened.map.load(100_000, 150_000)


def edit(name, change):
    def damage(folder):
        with h5py.File(folder / name, "r+") as file:
            change(file)

    return damage


def replace(name, key, value=None, **options):
    def change(file):
        old = file.pop(key)[()]
        if options:
            file.create_dataset(key, **{"shape": old.shape, "dtype": old.dtype} | options)
        else:
            file[key] = value(old)

    return edit(name, change)


def cut(name):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size - 100)


DAMAGE = {
    "no folder": (shutil.rmtree, "no prepared set.*alexnet-cupy prepare"),
    "half-made": (lambda folder: (folder / INDEX).unlink(), "unfinished"),
    "missing shard": (lambda folder: (folder / SHARD).unlink(), f"{SHARD} is missing"),
    "cut index": (cut(INDEX), f"{INDEX} is damaged"),
    "cut shard": (cut(SHARD), f"{SHARD} is damaged"),
    "not HDF5": (lambda folder: (folder / INDEX).write_text("hello"), "not a prepared set"),
    "another kind": (lambda folder: shutil.copy(folder / SHARD, folder / INDEX), "not a prepared set"),
    "another shard": (lambda folder: shutil.copy(folder / "val-00000.h5", folder / SHARD), "does not belong"),
    "newer index": (edit(INDEX, lambda file: file.attrs.modify("format_version", 999)), "Upgrade"),
    "newer shard": (edit(SHARD, lambda file: file.attrs.modify("format_version", 999)), "Upgrade"),
    "other size": (edit(INDEX, lambda file: file.attrs.modify("size", 17)), "mean has shape"),
    "NaN mean": (replace(INDEX, "mean", lambda old: old * np.nan), "mean has values"),
    "negative variance": (replace(INDEX, "eigenvalues", lambda old: -old), "eigenvalues has values"),
    "names short": (replace(INDEX, "class_names", lambda old: old[1:]), "class_names has shape"),
    "split is a path": (replace(INDEX, "splits", lambda _: hdf5.encode_text(["../x"])), "odd name"),
    "no shards": (replace(INDEX, "shards/train", lambda old: old[:0]), "has no images"),
    "unknown label": (replace(SHARD, "labels", lambda old: old + 3), "not one of the classes"),
    "changed label": (replace(SHARD, "labels", lambda old: old * 0), "does not belong"),
    "offsets fall": (replace(SHARD, "offsets", lambda old: old[::-1]), "offsets do not rise"),
    "absurd": (replace(SHARD, "labels", shape=(1 << 40,), chunks=(64,)), "larger than the file"),
    "chunked": (replace(SHARD, "jpegs", chunks=(64,)), "not one contiguous"),
    "link": (replace(SHARD, "jpegs", lambda _: h5py.ExternalLink("val-00000.h5", "jpegs")), "link"),
    "external": (replace(SHARD, "jpegs", external=[("raw", 0, h5py.h5f.UNLIMITED)]), "outside the file"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_bad_set_is_refused_on_opening(case, folder):
    damage, message = DAMAGE[case]
    damage(folder)
    with pytest.raises(AlexNetError, match=message) as refusal:
        open_split(folder, "train")
    assert "\n" not in str(refusal.value)


def test_images_of_another_size_than_the_index_says_never_reach_a_decoder(folder):
    replace(INDEX, "mean", lambda old: old[:8, :8])(folder)
    edit(INDEX, lambda file: file.attrs.modify("size", 8))(folder)
    with pytest.raises(AlexNetError, match="is not a 8x8 RGB PNG"):
        open_split(folder, "train").jpeg(0)


def test_an_unknown_split_lists_the_known_ones(original):
    with pytest.raises(AlexNetError, match=r"no split 'test'.*train, val"):
        open_split(original, "test")


def test_reading_a_set_imports_no_gpu_library_and_nothing_slow():
    script = "import sys, alexnet_cupy.pipelines; print(*{'cupy', 'nvidia.dali', 'scipy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""
