from pathlib import Path

from PIL import Image

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.cli import demo
from tests.commands import metrics, succeed


def test_the_whole_demo_learns_and_ends_with_the_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = succeed("demo", "--cpu").stdout.splitlines()
    assert ("synthetic" in printed[0], printed[-1].startswith("demo/report.html")) == (True, True)
    assert metrics(Path("demo/run"))[-1]["val_top1_error"] < 0.15  # guessing gives 0.875
    assert Image.open("demo/conv1.png").mode == "RGB"
    assert "How they developed" in Path("demo/report.html").read_text()
    assert Path("demo/report.html").stat().st_size < 10e6


def test_an_earlier_releases_demo_goes_on_as_it_began(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("alexnet_cupy.pipelines.views.page.write_page", lambda path, _: path.touch())
    for name, value in {"TRAIN_PER_CLASS": 2, "VAL_PER_CLASS": 1}.items():
        monkeypatch.setattr(demo, name, value)
    with monkeypatch.context() as earlier:
        earlier.setattr(demo, "RECIPE", {"epochs": 5, "lr": 0.01})
        succeed("demo", "--cpu")
    assert "already reached" in succeed("demo", "--cpu").stderr
    assert read_weights(Path("demo/run/last.h5")).settings.epochs == 5
