"""Sets that the first release finished are never changed, and still train, however their source is read now."""

import os
import shutil
from pathlib import Path

import pytest

from alexnet_cupy import AlexNetError
from alexnet_cupy.pipelines import open_split
from tests.commands import succeed, train_words
from tests.pipelines.preparing import prepare

MADE = Path(__file__).parents[2] / "released" / "v1-sources"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.fixture
def made(tmp_path):
    """A set is known by its source's names, sizes and times, and git keeps no times."""
    shutil.copytree(MADE, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*.jpg"):
        os.utime(path, ns=(0, 0))
    return tmp_path


def test_one_that_is_read_alike_is_accepted_and_a_lost_shard_is_made_as_it_was(made):
    name = "parted-copies"
    source, out = made / name / "source", made / name / "prepared"
    before = files(out)
    assert prepare(source, out, 8).reused == 8
    assert files(out) == before
    (out / "val-00000.h5").unlink()
    prepare(source, out, 8)
    assert open_split(out, "val").fingerprint == open_split(MADE / name / "prepared", "val").fingerprint
    assert prepare(source, out, 8).reused == 8
    assert files(out).keys() == before.keys()
    assert files(out)["train-00000.h5"] == before["train-00000.h5"]

    next(source.rglob("0.jpg")).unlink()
    with pytest.raises(AlexNetError, match="already holds a set"):
        prepare(source, out, 8)


def test_one_that_is_read_otherwise_is_left_alone(made):
    source, out = made / "images-and-meta/source", made / "images-and-meta/prepared"
    before = files(out)
    with pytest.raises(AlexNetError, match="a release that read them otherwise"):
        prepare(source, out, 8)
    assert files(out) == before
    assert len(open_split(out, "train")) + len(open_split(out, "val")) == 8


def test_it_still_trains(made):
    (model := made / "model.toml").write_text(
        'layers = [{ type = "dense", name = "fc", activation = "none" }]\ninput = { size = 8, crop = 8 }'
    )
    result = succeed(*train_words(made / "parted-copies/prepared", made / "run", "--model", model, "--epochs", 1))
    assert "95% interval 0% to 100%" in result.stdout  # its validation photos are copies
    assert (made / "run/best.h5").exists()
