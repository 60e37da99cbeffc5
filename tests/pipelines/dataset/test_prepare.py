"""What `prepare` stores, and what it does about bad files and earlier runs."""

import csv
import io
import os

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image, JpegImagePlugin

from alexnet_cupy import AlexNetError
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset import packing
from tests.commands import before_call, succeed
from tests.marks import posix_only
from tests.pipelines.photos import WNIDS, assert_labels_match_pixels, encode, photo, sorted_val, train_tree, write_tree
from tests.pipelines.preparing import prepare


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(packing, "IMAGES_PER_SHARD", 5)


@pytest.fixture
def source(tmp_path):
    return write_tree(tmp_path / "source", {"train": train_tree(4), "val": sorted_val()})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.h5")}


def interrupt(source, out, monkeypatch, shards_written):
    def stop():
        raise KeyboardInterrupt

    before_call(monkeypatch, packing, "write_shard", shards_written + 1, stop)
    with pytest.raises(KeyboardInterrupt):
        prepare(source, out, 16)


def test_the_mean_and_the_principal_components_are_the_training_pixels(tmp_path, out):
    random = np.random.default_rng(0)
    pixels = (random.random((12, 16, 16, 3)) @ random.uniform(0, 85, (3, 3))).astype(np.uint8)
    train = {f"{i}.png": encode(Image.fromarray(image), "PNG") for i, image in enumerate(pixels)}
    prepare(write_tree(tmp_path / "source", {"train/a": train, "val/a/0.jpg": photo(0)}), out, 16)

    val = open_split(out, "val")
    assert val.mean.dtype == np.float32
    np.testing.assert_allclose(val.mean, pixels.mean(axis=0), rtol=1e-6)
    covariance = np.cov(pixels.reshape(-1, 3).T, bias=True)
    np.testing.assert_allclose(val.eigenvectors * val.eigenvalues @ val.eigenvectors.T, covariance, rtol=1e-5)
    assert val.eigenvalues[0] > val.eigenvalues[1] > val.eigenvalues[2] > 0
    assert (val.eigenvectors.max(axis=0) == np.abs(val.eigenvectors).max(axis=0)).all()


def test_grey_photos_give_no_negative_variance(tmp_path, out):
    grey = {f"{i}.png": encode(Image.new("L", (9, 9), 37 * i), "PNG") for i in range(7)}
    prepare(write_tree(tmp_path / "source", {"a": grey, "b": grey}), out, 8)
    assert open_split(out, "train").eigenvalues.min() >= 0


def test_the_summary_gives_the_first_classes_and_the_extremes(tmp_path, out):
    tree = {f"{n}": {f"{i}.jpg": photo(0, 9 * n + i) for i in range({3: 5, 11: 1}.get(n, 2))} for n in range(12)}
    source = write_tree(tmp_path / "source", tree)
    line = succeed("prepare", "--imagenet", source, "--out", out, "--size", 8).stdout.splitlines()[-1]
    assert line.startswith("Classes: 0 (2), 1 (2), 2 (2), 3 (5), ")
    assert line.endswith("9 (2) and 2 more. The smallest is 11 (1), and the largest 3 (5).")


def test_stored_jpegs_are_baseline_with_full_chroma_and_no_metadata(source, out):
    odd = encode(Image.new("CMYK", (40, 30)), progressive=True, comment="private")
    write_tree(source, {f"train/{WNIDS[0]}/a.jpg": odd})
    prepare(source, out, 33)
    stored = Image.open(io.BytesIO(open_split(out, "train").jpeg(0)))
    assert (stored.mode, stored.size, JpegImagePlugin.get_sampling(stored)) == ("RGB", (33, 33), 0)
    assert not {"progressive", "comment", "exif"} & stored.info.keys()
    assert stored.quantization == Image.open(io.BytesIO(encode(stored.copy(), quality=90))).quantization


def test_the_files_do_not_depend_on_the_workers(source, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "IMAGES_WORTH_A_WORKER", 1)
    monkeypatch.setattr(packing, "IMAGES_PER_JOB", 2)
    prepare(source, tmp_path / "one", 16, workers=1)
    prepare(source, tmp_path / "two", 16, workers=2)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_the_fingerprint_follows_the_content_alone(source, tmp_path, monkeypatch):
    def fingerprint(name):
        prepare(source, tmp_path / name, 16)
        return open_split(tmp_path / name, "train").fingerprint

    seen = [fingerprint("first")]
    source = source.rename(tmp_path / "moved")
    write_tree(source, {f"train/{WNIDS[0]}/broken.jpg": b"x"})
    monkeypatch.setattr(packing, "IMAGES_PER_SHARD", 7)
    assert fingerprint("same") == seen[0]

    write_tree(source, {f"train/{WNIDS[0]}/{WNIDS[0]}_0.JPEG": photo(0, 99)})
    seen.append(fingerprint("image"))
    (source / f"train/{WNIDS[0]}/{WNIDS[0]}_3.JPEG").rename(source / f"train/{WNIDS[1]}/a.JPEG")
    seen.append(fingerprint("label"))
    for split in ("train", "val"):
        (source / split / WNIDS[2]).rename(source / split / "zebra")
    seen.append(fingerprint("class"))
    assert len(set(seen)) == 4


@posix_only
def test_unreadable_files_are_skipped_and_reported_as_text(source, out):
    bad = {"a.jpg": b"", "b.jpg": b"<html>", "c\x1b[2J.jpg": photo(0)[:-99]}
    write_tree(source, {"train/=1+1": bad | {"good.jpg": photo(0)}})
    (source / "train/=1+1/d.jpg").symlink_to("gone")
    with (source / "train/=1+1/e.jpg").open("wb") as huge:
        huge.truncate(1 << 30)
    summary = prepare(source, out, 16)
    assert (summary.images, summary.skipped) == ({"train": 13, "val": 6}, 5)
    rows = list(csv.DictReader(io.StringIO((out / "skipped.csv").read_text(encoding="utf-8"))))
    for row, reason in zip(rows, ["empty", "not an image", "truncated", "No such file", "256 MiB"], strict=True):
        assert (row["split"], row["class"]) == ("train", "'=1+1")
        assert reason in row["reason"]
    assert rows[2]["file"] == f"{source}/train/=1+1/c\\x1b[2J.jpg"


def test_a_shard_of_nothing_but_bad_files_shifts_no_label(source, out):
    write_tree(source, {f"train/{WNIDS[0]}/a{i}.jpg": b"x" for i in range(5)})
    prepare(source, out, 16)
    assert_labels_match_pixels(out, "train", 12)


def test_many_unreadable_files_leave_the_set_unfinished_until_repaired(source, out):
    write_tree(source, {f"train/{WNIDS[2]}/z{i}.jpg": b"x" for i in range(6)})
    with pytest.raises(AlexNetError, match=r"6 of 24 files \(25.0%\) are unreadable.*skipped.csv"):
        prepare(source, out, 16)
    with pytest.raises(AlexNetError, match="unfinished"):
        open_split(out, "train")
    write_tree(source, {f"train/{WNIDS[2]}/z{i}.jpg": photo(2) for i in range(6)})
    assert prepare(source, out, 16).reused == 16
    assert_labels_match_pixels(out, "train", 18)
    assert not (out / "skipped.csv").exists()


def test_one_percent_may_be_unreadable(tmp_path, out, monkeypatch):
    monkeypatch.setattr(packing, "IMAGES_PER_SHARD", 1000)
    good, bad = (dict.fromkeys(map("{}.jpg".format, range(297)), photo(0)), {f"x{i}.jpg": b"x" for i in range(3)})
    source = write_tree(tmp_path / "source", {"a": good | bad, "b": good | bad})
    assert prepare(source, out, 8, workers=1).skipped == 6


@posix_only
def test_a_file_name_need_not_be_utf8(source, out):
    write_tree(source, {os.fsdecode(b"train/n01440764/a\xff.jpg"): photo(0)})
    prepare(source, out, 16)
    assert open_split(out, "train").names[0] == "a\\udcff.jpg"


def test_a_rerun_redoes_only_the_shards_whose_files_changed(source, out, tmp_path, monkeypatch):
    interrupt(source, out, monkeypatch, shards_written=2)
    write_tree(source, {f"train/{WNIDS[0]}/{WNIDS[0]}_0.JPEG": photo(0, 99, (30, 30))})
    assert prepare(source, out, 16).reused == 5
    prepare(source, tmp_path / "fresh", 16)
    assert contents(out) == contents(tmp_path / "fresh")


def test_shards_left_from_a_larger_source_are_removed(source, out, tmp_path, monkeypatch):
    interrupt(source, out, monkeypatch, shards_written=3)
    prepare(write_tree(tmp_path / "smaller", train_tree(2)), out, 16)
    assert contents(out).keys() == {"index.h5", "train-00000.h5", "val-00000.h5"}


def test_a_finished_set_is_never_overwritten(source, out):
    prepare(source, out, 16)
    before = {path: path.stat().st_ino for path in out.glob("*.h5")}
    assert prepare(source, out, 16).reused == 18
    with pytest.raises(AlexNetError, match="already holds a set"):
        prepare(source, out, 8)
    write_tree(source, {f"train/{WNIDS[0]}/new.jpg": photo(0)})
    with pytest.raises(AlexNetError, match="already holds a set"):
        prepare(source, out, 16)
    assert {path: path.stat().st_ino for path in out.glob("*.h5")} == before


@pytest.mark.parametrize("name", ["index.h5", "train-00000.h5", "train-00003.h5"])
def test_someone_elses_file_in_the_way_is_never_overwritten(name, source, out):
    write_tree(out, {name: "precious"})
    with pytest.raises(AlexNetError, match=name):
        prepare(source, out, 16)
    assert (out / name).read_text(encoding="utf-8") == "precious"


def test_a_lost_shard_is_made_again(source, out):
    prepare(source, out, 16)
    before = contents(out)
    (out / "train-00001.h5").unlink()
    assert prepare(source, out, 16).reused == 13
    assert contents(out) == before


def test_the_set_may_lie_inside_its_source(source):
    for reused in (0, 18):
        assert prepare(source.parent, source.parent / "prepared", 16).reused == reused


@posix_only
def test_a_set_that_is_moved_meanwhile_leaves_the_next_one_alone(source, out, tmp_path, monkeypatch):
    newer = {}

    def move_and_prepare_anew():
        out.rename(tmp_path / "old")
        prepare(source, out, 8)
        newer.update(contents(out))

    before_call(monkeypatch, packing, "convert", 2, move_and_prepare_anew)
    with pytest.raises(AlexNetError, match=f"was moved while this command ran. Run it again with --out {tmp_path}/old"):
        prepare(source, out, 16)
    assert contents(out) == newer
    assert prepare(source, tmp_path / "old", 16).reused == 5


def test_two_runs_cannot_share_a_folder(source, out):
    with FileLock(out / ".lock"), pytest.raises(AlexNetError, match="Another `prepare`"):
        prepare(source, out, 16)
