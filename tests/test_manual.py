import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest

from alexnet_cupy import load
from alexnet_cupy.models.reading import PRESETS
from alexnet_cupy.pipelines.dataset.examples import draw_photos
from tests.commands import ROOT, succeed
from tests.conftest import SIMULATED
from tests.interchange.model_zoo import host_small_caffe

DRAWS_CURVES = True

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_the_walk_through(tmp_path, monkeypatch, capsys, request, server):
    if SIMULATED:  # as on a laptop
        request.getfixturevalue("machine").hardware.gpus = 0
    monkeypatch.chdir(tmp_path)
    draw_photos(Path("drawn"), 64, train=10, val=0)
    Path("photos").mkdir()
    for figure, animal in {"disc": "cat", "stripes": "dog"}.items():
        Path("drawn/train", figure).rename(f"photos/{animal}")
    Path("photos/cat/0000.jpg").rename("photos/cat/IMG_0001.jpg")
    host_small_caffe(server, monkeypatch)

    page = (ROOT / "docs/own-photos.md").read_text()
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        succeed(*shlex.split(line, comments=True)[1:])
    assert all(
        Path(name).exists() for name in ("errors.csv", "guesses.png", "model.onnx", "tuned/best.h5", "own/best.h5")
    )

    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    name, probability = capsys.readouterr().out.split()
    (expected,) = load("run/best.h5", "cpu").predict("photos/cat/IMG_0001.jpg")
    assert (name, float(probability)) == (["cat", "dog"][expected.argmax()], pytest.approx(expected.max(), abs=1e-4))


def test_the_commands_that_look_inside(tiny_set, tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prepared").symlink_to(tiny_set)
    shutil.copytree(tiny_run, "run")
    shutil.copy(tiny_set.with_name("photos") / "val/disc/0000.jpg", "cat.jpg")
    for line in re.search(r"```sh\n(.*?)```", (ROOT / "docs/looking.md").read_text(), re.DOTALL)[1].splitlines():
        succeed(*line.split()[1:], *["--cpu"] * ("batch" not in line))
    written = {path.name for path in Path().glob("*.*")} - {"cat.jpg"}
    assert written == {"maps.png", "units-conv2.png", "focus.png", "batch.png", "mistakes.png", "report.html"}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_readme_shows_the_real_model():
    shown = tomllib.loads(re.search(r"```toml\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1])
    preset = tomllib.loads(PRESETS["alexnet"].read_text())
    assert shown == {key: preset[key] for key in ("columns", "layers")}


def test_every_source_file_that_a_page_names_exists():
    folders = ("alexnet_cupy", "pipelines", "cli", "tests", "benchmarks", "experiments")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*")]
    for page in PAGES:
        for name in re.findall(r"`([\w/]+\.(?:py|cuh?))`", page.read_text()):
            assert any(file.endswith(f"/{name}") for file in files), f"{page.name}: {name}"
