"""Sets that the first release finished are still accepted as finished, even where it read their source otherwise."""

import os
import shutil
from pathlib import Path

import pytest

from alexnet_cupy import AlexNetError
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.preparing.prepare import prepare
from tests.pipelines.photos import photo, write_tree

MADE = Path(__file__).parents[2] / "released" / "v1-sources"


def classes(count):
    return {kind: {f"{n}.jpg": photo(label, n) for n in range(count)} for label, kind in enumerate("ab")}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.fixture
def made(tmp_path):
    """A set is known by its source's names, sizes and times, and git keeps no times."""
    shutil.copytree(MADE, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*.jpg"):
        os.utime(path, ns=(0, 0))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "warning"),
    [("parted-copies", "2 validation image(s) have identical copies"), ("images-and-meta", "with the classes images.")],
)
def test_it_is_accepted_unchanged_with_a_warning(name, warning, made, caplog):
    source, out = made / name / "source", made / name / "prepared"
    before = files(out)
    assert prepare(source, out, 8).reused == 8
    assert warning in caplog.text
    (out / "val-00000.h5").unlink()
    prepare(source, out, 8)
    assert open_split(out, "val").fingerprint == open_split(MADE / name / "prepared", "val").fingerprint
    assert prepare(source, out, 8).reused == 8
    assert files(out).keys() == before.keys()
    assert files(out)["train-00000.h5"] == before["train-00000.h5"]

    next(source.rglob("0.jpg")).unlink()
    with pytest.raises(AlexNetError, match="already holds a set"):
        prepare(source, out, 8)


def test_a_set_of_this_release_gets_no_such_allowance(tmp_path):
    source = write_tree(tmp_path / "source", {"train": classes(3)})
    prepare(source, tmp_path / "out", 8)
    write_tree(source, {"Test_Data": classes(1)})
    with pytest.raises(AlexNetError, match="already holds a set"):
        prepare(source, tmp_path / "out", 8)
