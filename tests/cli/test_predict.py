import errno
import json
import os
import shutil

import pytest
from matplotlib.figure import Figure
from PIL import Image

from alexnet_cupy import AlexNetError, load
from alexnet_cupy.cli.options import PICTURES
from alexnet_cupy.models.reading import read_model
from tests.commands import refusal, run, succeed
from tests.nets import TINY, save_random_weights
from tests.pipelines.photos import write_tree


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
        assert [entry["class"] for entry in result["predictions"]] == [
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


def test_a_figure_that_cannot_be_written_loses_no_result(photos, tiny_run, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(Figure, "savefig", fail)
    result = run(
        "predict", photos, "--cpu", "--weights", tiny_run / "best.h5", "--json", "--figure", tmp_path / "a.png"
    )
    assert (result.exit_code, len(json.loads(result.stdout)), "No space left" in result.stderr) == (1, 16, True)


def test_a_bad_file_is_reported_and_the_rest_are_classified(photos, tiny_run, tmp_path):
    (photos / "disc/0000.jpg").write_bytes(b"\xff\xd8 broken")
    (tmp_path / "empty").mkdir()
    result = run("predict", "--cpu", "--weights", tiny_run / "best.h5", "gone.jpg", tmp_path / "empty", photos)
    assert result.exit_code == 1
    assert len(result.stdout.splitlines()) == 15 * 6
    assert all(cause in result.stderr for cause in (f"disc{os.sep}0000.jpg", "gone.jpg: No such file", "no images in"))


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


def test_the_true_label_is_marked_where_it_is_known(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: axes.extend(figure.axes))
    save_random_weights(tmp_path / "w.h5", TINY, ["cat", "n01440764", "7"])
    labels = {"a/cat/1.jpg": "cat", "a/n01440764_18.JPEG": "n01440764", "a/dog/cat.jpg": "", "a/7_of_9.jpg": ""}
    labels |= {"a/cat/n02123045_1.jpg": "cat", "a/cat/n01440764_1.jpg": "cat"}
    write_tree(tmp_path, dict.fromkeys(labels, (photos / "ring/0001.jpg").read_bytes()))
    axes = []
    results = json.loads(
        succeed("predict", "--cpu", "--weights", "w.h5", *labels, "--json", "--figure", "f.png").stdout
    )

    for label, result, photo, bars in zip(labels.values(), results, axes[::2], axes[1::2], strict=True):
        names = [entry["name"] for entry in result["predictions"]]
        assert (photo.get_xlabel(), [text.get_text() for text in bars.texts]) == (label, names)
        assert [bar.get_width() for bar in bars.patches] == [entry["probability"] for entry in result["predictions"]]
        is_red = [bar.get_facecolor()[0] > bar.get_facecolor()[2] for bar in bars.patches]
        assert is_red == [name == label for name in names]
