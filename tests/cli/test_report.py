import re
import shutil
from base64 import b64decode
from html.parser import HTMLParser
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.figures.drawing import Slide
from alexnet_cupy.figures.filters import draw_filters
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.pipelines.dataset.examples import draw_photos
from alexnet_cupy.pipelines.views.settings import compare_settings
from tests.commands import metrics, refusal, succeed, train_words
from tests.marks import posix_only
from tests.nets import TINY_MODERN, save_random_weights
from tests.test_released import VERSION_1


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.text, self.tables, self._cell = [], "", [], None
        self.feed(Path(path).read_text("utf-8"))
        self.pictures = [attributes["src"] for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self._cell = ""

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.tables[-1][-1].append(self._cell)
            self._cell = None

    def handle_data(self, data):
        self.text += data
        self._cell = None if self._cell is None else self._cell + data

    def table(self, corner):
        (header, *rows), *_ = (table for table in self.tables if table[0][0] == corner)
        return header[1:], {row[0]: row[1:] for row in rows}


def opened(source):
    return Image.open(BytesIO(b64decode(source.partition(",")[2])))


@pytest.fixture(autouse=True)
def _elsewhere_and_without_the_slides(tmp_path, monkeypatch):
    """They take most of the time, and test_show.py and the demo's test draw them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Slide, "picture", lambda *_: None)
    monkeypatch.setattr(Slide, "without_heading", lambda _: Image.new("RGB", (8, 8)))


def test_two_runs(tiny_set, tiny_run):
    shutil.copytree(tiny_run, "run")
    succeed(*train_words(tiny_set, "plain", "--epochs", 10, "--without", "lrn", "--lr", 0.02))
    succeed("report", "run", "plain", "--data", tiny_set, "--cpu")
    page = Page()

    runs, differing = page.table("setting")
    assert "norm1" in differing.pop("order of the layers")[0]
    assert (runs, differing) == (
        ["run", "plain"],
        {"lr": ["0.01", "0.02"], "without": ["none", "lrn"], "norm1": ["lrn; k 1; alpha 0.1", "none"]},
    )
    best = min(line["val_top1_error"] for line in metrics(Path("plain")))
    assert page.table("run")[1]["plain"][0] == f"{best:.1%}"
    succeed("eval", "--weights", "plain/best.h5", "--data", tiny_set, "--cpu", "--per-class", "errors.csv")
    scored = [line.split(",") for line in Path("errors.csv").read_text(encoding="utf-8").splitlines()[1:]]
    by_class = {name: [cells[0], cells[2]] for name, cells in page.table("class")[1].items()}
    assert by_class == {name: [images, f"{float(error):.0%}"] for _, name, images, error, _ in scored}
    assert all(sum(int(cell or 0) for cell in row) == 2 for row in page.table("")[1].values())

    assert re.findall(r"(?:At the|After epoch) (\w+);", page.text)[:6] == ["start", "1", "2", "3", "6", "10"]
    for picture, name, width in ((3, "best.h5", 1200), (9, "last.h5", 600)):
        expected = draw_filters(read_weights(tiny_run / name), "conv1", width)
        np.testing.assert_array_equal(opened(page.pictures[picture]), expected)
    for heading in ("what training shows it", "way through", "units of conv3", "where it looks", "highest loss"):
        assert page.text.count(heading) == 2

    assert all(opened(source).load() for source in page.pictures)
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert all(link.startswith(("data:", "#")) for link in links)
    assert not re.search(r"url\(|@import|<script", Path("report.html").read_text(encoding="utf-8"))


@posix_only
def test_names_stay_text():
    draw_photos(Path("drawn"), 28, train=3, val=1)
    names = ["<img src=x onerror=alert(1)>", '{{ 7*7 }} & "猫" $x$\x1b']
    for split in ("train", "val"):
        Path("photos", split).mkdir(parents=True)
        for figure, name in zip(("disc", "ring"), names, strict=True):
            folder = Path("drawn", split, figure).rename(Path("photos", split, name))
            (folder / "0000.jpg").rename(folder / "<script>\udcff.jpg")
    succeed(*train_words("photos", run := "<b>run", "--epochs", 1))
    succeed("report", run, "--data", "photos", "--cpu")
    page = Page()
    assert set(page.table("class")[1]) == {names[0], names[1].replace("\x1b", "\\x1b")}
    assert f"val/{names[0]}/<script>\\udcff.jpg" in page.text
    assert "Inside <b>run" in page.text
    assert all(source.startswith("data:") for source in page.pictures)
    assert "script" not in dict(page.tags)


def test_a_run_of_the_first_release_reports_without_the_filters_history():
    Path("old").mkdir()
    shutil.copy(VERSION_1 / "weights.h5", "old/last.h5")
    result = succeed("report", "old", "--data", VERSION_1 / "prepared", "--cpu")
    text = Page().text
    assert ("sea snake" in text, "layer's filters" in text, "how they developed" in text) == (True, True, False)
    assert "Warning" not in result.stderr


def test_runs_of_every_kind_without_their_photos(tiny_set, tiny_run):
    succeed("adapt", "--weights", tiny_run / "best.h5", "--data", tiny_set, "--run", "adapted", "--cpu")
    succeed(*train_words(tiny_set, "begun", "--steps", 2))
    Path("bare").mkdir()
    shutil.copy(tiny_run / "metrics.jsonl", "bare")
    for run in ("adapted", "begun"):
        Path(run, "data-path.json").unlink()
    assert "Give --data" in succeed("report", "adapted", "begun", "bare", "--cpu").stderr
    page, error = Page(), read_weights(Path("adapted/best.h5")).adaptation.val_top1_error
    results = page.table("run")[1]
    assert (results["adapted"][0], results["begun"][4], results["bare"][4][-5:]) == (
        f"{error:.1%}",
        "none yet",
        "of 10",
    )
    assert (page.text.count("What needs its photos is left out"), "Validation is solid" in page.text) == (2, True)
    assert page.text.count("It has no weights") == 1


def test_an_adapted_run_gives_one_account(tiny_set):
    save_random_weights(Path("net.h5"), TINY_MODERN, 3)
    said = succeed("adapt", "--weights", "net.h5", "--data", tiny_set, "--cpu").stdout
    succeed("report", "--cpu")
    page, error = Page(), re.search(r"error (.*?\))", said)[1]
    assert f"The top-1 error of run is {error}." in page.text
    printed = re.findall(r"(?m)^(\w+) +(7) +(\d)", said)
    assert page.table("class")[1] == {name: [photos, f"{int(wrong) / 7:.0%}"] for name, photos, wrong in printed}
    matrix = np.array([[int(cell or 0) for cell in row] for row in page.table("")[1].values()])
    assert error.startswith(f"{1 - matrix.trace() / 56:.1%} on {matrix.sum()} photos")
    assert "pretrained (net.h5)" in page.text
    assert not re.search("weight std|LRN|training photos too|convolution 1", page.text)
    assert all(label != guess for label, guess in re.findall(r"label: (\w+)prediction: (\w+), \d+%\s+loss", page.text))


def test_a_damaged_best_gives_way_to_the_checkpoint(tiny_run):
    shutil.copytree(tiny_run, "run")
    Path("run/best.h5").write_bytes(b"")
    succeed("report", "run", "--cpu")
    assert all(words in Page().text for words in ("best.h5 is damaged", "those of last.h5, at step 50"))
    assert re.search(r"lr divided at steps\s*25, 38", Page().text)


def test_data_need_only_fit_one_run(tiny_set, tiny_run):
    Path("old").mkdir()
    shutil.copy(VERSION_1 / "weights.h5", "old/last.h5")
    assert "takes 16-pixel images" in refusal("report", "old", "--data", tiny_set, "--cpu")
    assert not Path("report.html").exists()
    shutil.copytree(tiny_set, "prepared")
    succeed("report", "old", tiny_run, "--cpu")
    assert Page().table("class")[0] == ["photos", f"error of {tiny_run.name}"]
    assert "learnt from different data" in Page().text


def test_each_run_is_shown_with_its_own_photos_and_classes(tiny_set, tiny_run):
    shutil.copytree(tiny_set.parent / "photos", "fewer", ignore=shutil.ignore_patterns("checks", "cross", "disc"))
    succeed(*train_words("fewer", "five", "--epochs", 1))
    succeed("report", tiny_run, "five", "--cpu")
    page = Page()
    eight, five = (table for table in page.tables if table[0][0] == "class")
    assert (len(eight), five[0][2:]) == (9, ["error of five"])
    assert {row[0] for row in five[1:]} == {"dots", "ring", "stripes", "target", "triangle"}
    assert ("better" in page.text.partition("Validation is solid")[0], "prepared was prepared from" in page.text) == (
        False,
        True,
    )


def test_layers_are_aligned_by_their_order():
    files = (WeightsFile(read_model(name), [], [], None, {}) for name in ("mini", "mini-modern"))
    rows = dict(compare_settings([SimpleNamespace(header=file, set_name="") for file in files]))
    assert [name for name in rows if "pool" in name and ["none"] not in rows[name]] == ["pool1", "pool2", "pool5"]
    assert [name for name in rows if name in rows["order of the layers"][0]][:3] == ["conv1", "norm1", "pool1"]
    for first, second in (rows[f"conv{n}"] for n in range(1, 6)):
        assert [phrase.split()[0] for phrase in first] == [phrase.split()[0] for phrase in second]


def test_bad_input(tiny_run):
    Path("mine.html").write_text("<p>My essay</p>")
    assert "did not write" in refusal("report", tiny_run, "--out", "mine.html")
    assert Path("mine.html").read_text(encoding="utf-8") == "<p>My essay</p>"
    assert "End it in .html" in refusal("report", tiny_run, "--out", "best.h5")
    assert "not a run folder" in refusal("report", "gone")
    assert "no prepared set in gone" in refusal("report", tiny_run, "--data", "gone", "--cpu")
