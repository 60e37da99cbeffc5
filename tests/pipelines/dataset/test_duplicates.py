import csv
import io

import numpy as np
import pytest
from PIL import Image

from alexnet_cupy import AlexNetError
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset import packing, similarity
from alexnet_cupy.pipelines.dataset.examples import draw_photos
from alexnet_cupy.pipelines.sources.table import Flags
from tests.commands import before_call
from tests.pipelines.photos import WNIDS, assert_labels_match_pixels, encode, photo, scene, tar, write_tree
from tests.pipelines.preparing import prepare


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(packing, "IMAGES_PER_SHARD", 16)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def as_png(jpeg):
    return encode(Image.open(io.BytesIO(jpeg)), "PNG")


def stored(folder, split):
    images = open_split(folder, split)
    return [images.jpeg(i) for i in range(len(images))]


def names(folder, split):
    return set(open_split(folder, split).names)


def given_splits(a, b):
    train = {a: {"0.jpg": photo(0), "1.jpg": photo(0, 1), "2.jpg": photo(0, 2), "3.jpg": photo(0, 3)}}
    train |= {b: {"4.jpg": photo(1), "twin.jpg": photo(0, 2), "harmless.jpg": photo(1), "large.jpg": encode(scene(0))}}
    val = {a: {"leak.png": as_png(photo(0)), "own.jpg": photo(0, 9)}, b: {"leak.jpg": photo(0, 1)}}
    return {"train": train, "val": val, "test": {b: {"small.jpg": encode(scene(0).resize((50, 50)), quality=40)}}}


def test_a_training_duplicate_of_a_held_out_image_is_dropped_and_listed(tmp_path, out, caplog):
    source, said = write_tree(tmp_path / "source", given_splits("a", "b")), []
    assert prepare(source, out, 16, announce=said.append).images == {"train": 5, "val": 3, "test": 1}
    assert names(out, "train") == {"2.jpg", "3.jpg", "4.jpg", "twin.jpg", "harmless.jpg"}
    assert any("Dropped 3 training image(s)" in line for line in said)
    assert [message.partition(";")[0] for message in caplog.messages] == ["2 image(s) have duplicates in another class"]
    groups = {}
    for row in csv.DictReader(io.StringIO((out / "copies.csv").read_text(encoding="utf-8"))):
        groups.setdefault(row["image"], []).append(
            f"{row['split']} {row['file'].removeprefix(f'{source.as_posix()}/')}"
        )
    assert sorted(groups.values()) == [
        ["dropped train/a/0.jpg", "val val/a/leak.png"],
        ["dropped train/a/1.jpg", "val val/b/leak.jpg"],
        ["dropped train/b/large.jpg", "test test/b/small.jpg"],
        ["train train/a/2.jpg", "train train/b/twin.jpg"],
    ]
    before = stored(out, "train")
    (out / "train-00000.h5").unlink()
    prepare(source, out, 16)
    assert stored(out, "train") == before


def test_wnids_do_not_excuse_many_duplicates(tmp_path, out):
    assert prepare(write_tree(tmp_path / "source", given_splits(*WNIDS[:2])), out, 16).images["train"] == 5


def test_a_class_that_would_lose_all_its_images_is_refused(tmp_path, out):
    both = {kind: {f"{n}.jpg": photo(label, n) for n in range(4)} for label, kind in enumerate("ab")}
    with pytest.raises(AlexNetError, match=r"Every training image of a, b is a duplicate.*--val-fraction"):
        prepare(write_tree(tmp_path / "source", {"train": both, "val": both}), out, 16)
    assert prepare(tmp_path / "source", out, 16, Flags(val_fraction=0.25)).images == {"train": 6, "val": 2}


def test_a_duplicate_of_a_test_image_is_not_held_out_either(tmp_path, out):
    train = {kind: {f"{kind}{n}.jpg": photo(label, n) for n in range(12)} for label, kind in enumerate("ab")}
    test = {kind: dict([*files.items()][2:]) for kind, files in train.items()}
    prepare(write_tree(tmp_path / "source", {"train": train, "test": test}), out, 16)
    assert names(out, "train") | names(out, "val") == {"a0.jpg", "a1.jpg", "b0.jpg", "b1.jpg"}


VIEWS = {
    "resized": lambda image, k: image.resize((104 - 20 * k,) * 2),
    "recompressed": lambda image, k: Image.open(io.BytesIO(encode(image, quality=90 - 25 * k))),
    "the next frame": lambda image, k: image.crop((k, 0, 96 + k, 96)),
}


def near_duplicate_tree(view):
    return {
        c: {f"{c}{n}-{k}.png": encode(view(scene([ord(c), n], 104), k), "PNG") for n in range(10) for k in range(4)}
        for c in "ab"
    }


@pytest.mark.parametrize("size", [16, 64])
@pytest.mark.parametrize("view", VIEWS)
def test_near_duplicates_stay_on_one_side(view, size, tmp_path, out):
    assert prepare(write_tree(tmp_path / "source", near_duplicate_tree(VIEWS[view])), out, size).images == {
        "train": 72,
        "val": 8,
    }
    train, val = ({name.partition("-")[0] for name in names(out, split)} for split in ("train", "val"))
    assert (len(val), train & val) == (2, set())


def test_the_flag_keeps_photos_that_only_look_alike(tmp_path, out):
    source = write_tree(tmp_path / "source", given_splits("a", "b"))
    prepare(source, out, 16, Flags(group_by="none"))
    assert {"large.jpg", "0.jpg"} & names(out, "train") == {"large.jpg"}
    with pytest.raises(AlexNetError, match="already holds a set"):
        prepare(source, out, 16)


def test_the_colours_are_those_of_the_images_that_training_ends_with(tmp_path, out):
    prepare(write_tree(tmp_path / "source", near_duplicate_tree(VIEWS["the next frame"])), out, 16)
    train = open_split(out, "train")
    pixels = np.stack([train.image(i) for i in range(len(train))])
    np.testing.assert_allclose(train.mean, pixels.mean(axis=0), rtol=1e-6)
    covariance = np.cov(pixels.reshape(-1, 3).T, bias=True)
    np.testing.assert_allclose(train.eigenvalues, np.linalg.eigvalsh(covariance)[::-1], rtol=1e-5)


def test_an_interruption_while_repacking_loses_no_work(tmp_path, out, monkeypatch):
    def stop():
        raise KeyboardInterrupt

    source = write_tree(tmp_path / "source", near_duplicate_tree(VIEWS["resized"]))
    prepare(source, tmp_path / "whole", 16)
    first_packing = 5 + 1  # shards of training and of validation images
    before_call(monkeypatch, packing, "write_shard", first_packing + 2, stop)
    with pytest.raises(KeyboardInterrupt):
        prepare(source, out, 16)
    assert prepare(source, out, 16).reused == 80
    made, expected = (
        {path.name: path.read_bytes() for path in folder.iterdir()} for folder in (out, tmp_path / "whole")
    )
    assert made == expected


def test_a_subject_and_a_duplicate_join_into_one_group(tmp_path, out):
    """Patients 2k and 2k + 1 share a photo."""
    photos = {f"{n}.jpg": encode(scene(n - (n % 4 == 2))) for n in range(80)}
    rows = "".join(f"{n}.jpg,{'ab'[n // 40]},p{n // 2}\n" for n in range(80))
    prepare(write_tree(tmp_path / "source", photos | {"a.csv": "file,label,patient\n" + rows}), out, 16)
    train, val = ({int(name[:-4]) // 4 for name in names(out, split)} for split in ("train", "val"))
    assert (len(val), train & val) == (2, set())


def test_a_fixed_cameras_photos_are_no_group(tmp_path, out):
    def frame(n):
        pixels = np.array(scene(0))
        pixels[40:44, 2 * n : 2 * n + 4] = 0
        return encode(Image.fromarray(pixels))

    tree = {kind: {f"{n}.jpg": frame(20 * label + n) for n in range(20)} for label, kind in enumerate("ab")}
    source, said = write_tree(tmp_path / "source", tree), []
    assert prepare(source, out, 32, announce=said.append).images == {"train": 36, "val": 4}
    assert "Most images of a, b look alike, as from a fixed camera" in "".join(said)


def test_the_demos_pictures_and_blank_ones_stay_distinct(tmp_path, out, monkeypatch):
    monkeypatch.setattr(packing, "IMAGES_PER_SHARD", 1000)
    draw_photos(source := tmp_path / "source", 64, train=40, val=20)
    grain = np.random.default_rng(0).integers(120, 130, (4, 64, 64, 3), np.uint8)
    write_tree(
        source,
        {
            f"{('train', 'val')[n % 2]}/disc/blank{n}.png": encode(Image.fromarray(pixels), "PNG")
            for n, pixels in enumerate(grain)
        },
    )
    assert prepare(source, out, 64, workers=1).images == {"train": 322, "val": 162}


def test_every_pair_within_six_bits_is_found_and_few_thumbnails_are_read():
    random, count, asked = np.random.default_rng(0), 5000, []
    signed = np.zeros(2 * count, similarity.HASH)
    flips = [sum(1 << int(bit) for bit in random.choice(64, 6, replace=False)) for _ in range(500)]
    hashes = signed["hashes"][:, 0]
    hashes[:] = random.integers(0, 2**64, 2 * count, np.uint64)
    hashes[count : count + 500] = hashes[:500] ^ np.array(flips, np.uint64)

    def thumbnails_of(numbers):
        asked.extend(numbers)
        return np.stack([scene(number % count, 16) for number in numbers])

    expected = np.arange(2 * count)
    expected[count : count + 500] = range(500)
    assert np.array_equal(similarity.near_duplicates(signed, thumbnails_of, turns=False), expected)
    assert len(asked) < 1100


@pytest.mark.parametrize("copy", [bytes, as_png], ids=["same bytes", "same pixels"])
@pytest.mark.parametrize(("copies", "held"), [(1, 4), (4, 10)])
def test_a_held_out_split_never_divides_duplicates(copy, copies, held, tmp_path, out, caplog):
    def photos(label):
        return {
            f"{n}-{k}.jpg": (copy if k else bytes)(photo(label, n))
            for n in range(20 // (copies + 1))
            for k in range(copies + 1)
        }

    source = write_tree(tmp_path, {"photos.tar.gz": tar({"a": photos(0), "b": photos(1)}, "gz")}) / "photos.tar.gz"
    assert prepare(source, out, 16).reused == 0
    assert not set(stored(out, "train")) & set(stored(out, "val"))
    assert_labels_match_pixels(out, "val", held)
    assert_labels_match_pixels(out, "train", 40 - held)
    assert not caplog.messages

    before = {path.name: path.read_bytes() for path in out.iterdir()}
    assert prepare(source, out, 16).reused == 40
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
    val = stored(out, "val")
    (out / "val-00000.h5").unlink()
    prepare(source, out, 16)
    assert (stored(out, "val"), (out / "index.h5").read_bytes()) == (val, before["index.h5"])
    with pytest.raises(AlexNetError, match="already holds a set"):
        prepare(source, out, 16, Flags(val_fraction=0.5))


def test_photos_that_are_all_duplicates_still_make_a_set_with_a_warning(tmp_path, out, caplog):
    tree = {kind: {f"{n}.jpg": photo(label) for n in range(4)} for label, kind in enumerate("ab")}
    assert prepare(write_tree(tmp_path / "source", tree), out, 8).images == {"train": 6, "val": 2}
    assert "2 validation image(s) have duplicates in training" in caplog.text
