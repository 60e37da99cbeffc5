import csv
import io

import pytest
from PIL import Image

from alexnet_cupy import AlexNetError
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.preparing import packing
from alexnet_cupy.pipelines.preparing.prepare import prepare
from tests.pipelines.photos import assert_labels_match_pixels, encode, photo, tar, write_tree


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


def test_leaks_and_twins_are_counted_and_listed(tmp_path, out, caplog):
    train = {"a": {"0.jpg": photo(0), "1.jpg": photo(0, 1), "2.jpg": photo(0, 2), "3.jpg": photo(0, 3)}}
    train |= {"b": {"0.jpg": photo(1), "twin.jpg": photo(0, 2), "harmless.jpg": photo(1)}}
    val = {"a": {"leak.png": as_png(photo(0)), "own.jpg": photo(0, 9)}, "b": {"leak.jpg": photo(0, 1)}}
    source = write_tree(tmp_path / "source", {"train": train, "val": val})
    prepare(source, out, 16)
    assert [message.partition(";")[0] for message in caplog.messages] == [
        "2 validation image(s) have identical copies in training, 1 of them under another class",
        "1 image(s) have identical copies in two classes of one split",
    ]
    groups = {}
    for row in csv.DictReader(io.StringIO((out / "copies.csv").read_text())):
        groups.setdefault(row["image"], []).append(row["file"].removeprefix(f"{source}/"))
    assert sorted(groups.values()) == [
        ["train/a/0.jpg", "val/a/leak.png"],
        ["train/a/1.jpg", "val/b/leak.jpg"],
        ["train/a/2.jpg", "train/b/twin.jpg"],
    ]


@pytest.mark.parametrize("copy", [bytes, as_png], ids=["same bytes", "same pixels"])
@pytest.mark.parametrize(("copies", "held"), [(1, 4), (4, 10)])
def test_a_held_out_split_never_parts_copies(copy, copies, held, tmp_path, out, caplog):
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
    (out / "val-00000.h5").unlink()
    prepare(source, out, 16)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
    with pytest.raises(AlexNetError, match="already holds a set"):
        prepare(source, out, 16, val_fraction=0.5)


def test_photos_that_are_all_copies_still_make_a_set_with_a_warning(tmp_path, out, caplog):
    tree = {kind: {f"{n}.jpg": photo(label) for n in range(4)} for label, kind in enumerate("ab")}
    assert prepare(write_tree(tmp_path / "source", tree), out, 8).images == {"train": 6, "val": 2}
    assert "2 validation image(s) have identical copies in training" in caplog.text
