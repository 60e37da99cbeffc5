import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from alexnet_cupy import AlexNetError, load
from alexnet_cupy.cli.options import PICTURES
from alexnet_cupy.figures.figure4 import Verdict, draw_verdicts
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.pipelines.jobs.data import label_from_path
from tests.commands import refusal, run, succeed
from tests.nets import TINY, save_random_weights


@pytest.fixture
def photos(tiny_set, tmp_path):
    return shutil.copytree(tiny_set.parent / "photos/val", tmp_path / "photos")


def test_files_and_folders(photos, tiny_run, tmp_path, gpus):
    (photos / ".DS_Store").write_text("not a photo")
    (photos / "notes.txt").write_text("nor this")
    paths, model = [photos / "ring/0001.jpg", *sorted(photos.glob("*/*.jpg"))], load(tiny_run / "best.h5", "cpu")
    words = ["predict", "--weights", tiny_run / "best.h5", "--batch-size", 5, "--gpus", *gpus, paths[0], photos]
    results = json.loads(succeed(*words, "--json", "--top", 2, "--figure", tmp_path / "figure.png").stdout)
    assert [result["file"] for result in results] == list(map(str, paths))
    for result, expected in zip(results, model.predict(paths), strict=True):
        assert [guess["class"] for guess in result["predictions"]] == [
            model.classes[i] for i in (-expected).argsort()[:2]
        ]
        assert result["predictions"][0]["probability"] == pytest.approx(expected.max(), abs=1e-5)
    assert Image.open(tmp_path / "figure.png").size == (1600, 990)


@pytest.mark.parametrize("ending", PICTURES)
def test_a_figure_replaces_an_earlier_one_but_never_a_photo(ending, photos, tiny_run, tmp_path):
    photo = photos / "ring/0001.jpg"
    words, before = ["predict", "--cpu", "--weights", tiny_run / "best.h5", photo, "--figure"], photo.read_bytes()
    assert "did not draw" in refusal(*words, photo)
    assert photo.read_bytes() == before
    succeed(*words, figure := tmp_path / f"figure{ending}")
    succeed("dump-filters", "conv1", "--weights", tiny_run / "best.h5", "--out", figure)
    succeed(*words, figure)


def test_a_bad_file_is_reported_and_the_rest_are_classified(photos, tiny_run, tmp_path):
    (photos / "disc/0000.jpg").write_bytes(b"\xff\xd8 broken")
    (tmp_path / "empty").mkdir()
    result = run("predict", "--cpu", "--weights", tiny_run / "best.h5", "gone.jpg", tmp_path / "empty", photos)
    assert result.exit_code == 1
    assert len(result.stdout.splitlines()) == 15 * 6
    assert all(cause in result.stderr for cause in ("disc/0000.jpg", "gone.jpg: No such file", "no images in"))


def test_a_file_over_the_limit_is_refused_unread(photos, tiny_run):
    os.truncate(photo := photos / "ring/0001.jpg", (256 << 20) + 1)
    assert "it is larger than 256 MiB" in refusal("predict", "--cpu", "--weights", tiny_run / "best.h5", photo)
    with pytest.raises(AlexNetError, match="it is larger than 256 MiB"):
        load(tiny_run / "best.h5", "cpu").predict(photo)


def test_members_of_different_sizes_and_names_that_stay_text(photos, tmp_path):
    classes = ["\x1b[2J$\\frac{$", "猫", "disc"]
    for model in (TINY, read_model("mini")):
        save_random_weights(tmp_path / f"{model.name}.h5", model, classes)
    members = ["--weights", tmp_path / "tiny.h5", "--weights", tmp_path / "mini.h5"]
    listing = succeed("predict", "--cpu", *members, photos / "disc", "--figure", tmp_path / "f.jpg").stdout
    assert ("\\x1b[2J$\\frac{$" in listing, "\x1b" in listing) == (True, False)


def test_the_true_label_is_marked_where_it_is_known():
    classes = ["cat", "n01440764", "7"]
    labels = {"a/cat/1.jpg": 0, "a/n01440764_18.JPEG": 1, "a/dog/cat.jpg": None, "a/7_of_9.jpg": None}
    labels |= {"a/cat/n02123045_1.jpg": 0, "a/cat/n01440764_1.jpg": 0}
    assert {name: label_from_path(Path(name), classes) for name in labels} == labels

    verdict = Verdict(np.zeros((8, 8, 3), np.uint8), 0, np.array([2, 0, 1]), np.array([0.5, 0.3, 0.2]))
    photo, bars = draw_verdicts([verdict], classes).axes
    assert (photo.get_xlabel(), [text.get_text() for text in bars.texts]) == ("cat", ["7", "cat", "n01440764"])
    assert [bar.get_width() for bar in bars.patches] == [0.5, 0.3, 0.2]
    assert [bar.get_facecolor()[0] > bar.get_facecolor()[2] for bar in bars.patches] == [False, True, False]
