"""On ILSVRC-2012's classes, published errors stand beside the user's."""

import shutil
from pathlib import Path

import pytest

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.figures import curves
from alexnet_cupy.published import IMAGENET, describe_known_error, describe_papers_errors, is_ilsvrc_2012
from tests.commands import succeed
from tests.nets import TINY_FILE
from tests.pipelines.photos import encode, scene, write_tree

DRAWS_CURVES = True
WNIDS = [line[:9] for line in IMAGENET.read_text(encoding="utf-8").splitlines()]


@pytest.fixture(scope="module")
def imagenet(tmp_path_factory):
    """A photo of each class, and five epochs of a tiny net that is called alexnet."""
    folder = tmp_path_factory.mktemp("imagenet")
    names = [f"train/{wnid}/0.jpg" for wnid in WNIDS] + [f"val/{wnid}/1.jpg" for wnid in WNIDS[:12]]
    write_tree(folder / "photos", {name: encode(scene(number)) for number, name in enumerate(names)})
    succeed("prepare", "--imagenet", folder / "photos", "--size", 28, "--out", folder / "prepared")
    return folder, train(folder, folder / "run", "--model", shutil.copy(TINY_FILE, folder / "alexnet.toml"))


def train(folder, run, *flags):
    return succeed(
        "train", "--cpu", "--data", folder / "prepared", "--run", run, "--epochs", 5, "--batch-size", 100, *flags
    ).stderr


def known_points(figure):
    lines = (line for axes in figure.axes for line in axes.lines if line.get_label().startswith("known run"))
    return [line.get_xydata().round(2).tolist() for line in lines]


def test_each_epoch_and_the_curves_have_the_known_run(imagenet, tmp_path, monkeypatch):
    folder, log = imagenet
    known = [line.partition("(known run ")[2] for line in log.splitlines() if line.startswith("epoch")]
    assert known == [*["67.0% at epoch 4)"] * 3, "67.0%)", "about 65.2%)"]
    assert all(words in log for words in ("batch 1,024", "should lag", "yours has 1,000", "5.27 after 1,000,000"))
    losses, errors = [[0.08, 6.89], [0.39, 6.36], [0.78, 5.27], [2.03, 3.59]], [[4, 0.67], [8, 0.6]]
    assert known_points(curves.draw_curves(read_weights(folder / "run/last.h5"))) == [losses, errors]

    monkeypatch.chdir(tmp_path)
    figures = []
    monkeypatch.setattr("alexnet_cupy.pipelines.views.page._data_url", lambda picture, **_: figures.append(picture))
    monkeypatch.setattr("alexnet_cupy.figures.drawing.save_picture", lambda picture, _: figures.append(picture))
    shutil.copytree(folder / "run", "run", ignore=shutil.ignore_patterns("*.json"))
    assert "NVCaffe" in succeed("compare", "run").stderr
    succeed("report", "run", "--cpu")
    assert list(map(known_points, figures[:4])) == [[losses, errors], [errors], [losses], []]
    assert "NVCaffe" in Path("report.html").read_text(encoding="utf-8")


def test_other_nets_and_other_data_have_none(imagenet, tiny_set, tmp_path):
    folder, _ = imagenet
    assert "known run" not in train(folder, tmp_path / "tiny", "--model", TINY_FILE, "--steps", 10)
    assert "known run" not in train(folder, tmp_path / "tuned", "--init", folder / "run", "--steps", 10)
    assert "known run" not in train(tiny_set.parent, tmp_path / "shapes", "--model", folder / "alexnet.toml")
    assert not known_points(curves.draw_curves(read_weights(tmp_path / "shapes/last.h5")))
    assert "paper" not in succeed("eval", "--cpu", "--weights", tmp_path / "shapes").stdout
    assert is_ilsvrc_2012([f"{wnid}-name" for wnid in reversed(WNIDS)])
    assert not is_ilsvrc_2012([*WNIDS[1:], "n00000001"])


def test_eval_gives_the_papers_figure_for_its_crops(imagenet):
    words = ["eval", "--cpu", "--weights", run := imagenet[0] / "run"]
    _, paper, caveat = succeed(*words).stdout.splitlines()
    assert ("about 42.5% for one net" in paper, "50,000 validation images. These are 12," in caveat) == (True, True)
    assert "top-1 40.7%, top-5 18.2% for one net.\n" in succeed(*words, "--crops", 10).stdout
    assert "top-1 38.1%, top-5 16.4% for five" in succeed(*words, run / "last.h5", "--crops", 10).stdout
    assert "paper" not in succeed(*words, "--split", "train").stdout + succeed(*words, "--fit", "whole").stdout
    assert len(list(describe_papers_errors(10, 1, 50_000))) == 1


def test_the_known_run_is_not_extrapolated():
    assert list(map(describe_known_error, (100, 120))) == ["known run 41.4%", "known run 41.4% at epoch 100"]
