"""Links that lead to themselves, very deep folders, and a terminal that is closed or knows few letters."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.pipelines import open_split
from tests.commands import refusal, run, succeed, train_words
from tests.marks import posix_only
from tests.pipelines.photos import photo, train_tree, write_tree, zipped

DRAWS_CURVES = True
pytestmark = posix_only

PREPARE = ["prepare", "--imagenet", "photos", "--size", 16]
PROGRAM = [sys.executable, "-m", "alexnet_cupy.cli"]


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield write_tree(Path("photos"), train_tree(3))
    subprocess.run(["rm", "-rf", *tmp_path.iterdir()], check=True)  # shutil recurses


@pytest.fixture
def predict(tiny_run):
    return ["predict", "--cpu", "--json", "--weights", str(tiny_run / "best.h5")]


def nest(folder, depth, name="d"):
    """Puts a photo at the bottom, even if that is further than a path can go."""
    script = "import os, sys\nfor _ in range(int(sys.argv[1])): os.mkdir(sys.argv[2]); os.chdir(sys.argv[2])\n"
    script += "open('deep.jpg', 'wb').write(sys.stdin.buffer.read())"
    subprocess.run([sys.executable, "-c", script, str(depth), name], input=photo(0), cwd=folder, check=True)


def prepared_names():
    return [name for split in ("train", "val") for name in open_split("prepared", split).names]


def test_an_entry_that_cannot_be_followed_is_skipped_and_listed(photos, predict):
    links = {"loop": "loop", "n01440764/loop.jpg": "loop.jpg", "n01751748/a": "b", "n01751748/b": "a", "cats": "gone"}
    for name, target in links.items():
        (photos / name).symlink_to(target)
    assert "Skipped 5 unreadable" in succeed(*PREPARE).stderr
    rows = list(csv.DictReader(Path("prepared/skipped.csv").read_text(encoding="utf-8").splitlines()))
    assert {row["file"] for row in rows} == {f"photos/{name}" for name in links}
    assert len(prepared_names()) == 9

    result = run(*predict, photos)
    assert (result.exit_code, len(json.loads(result.stdout))) == (1, 9)
    assert all(f"Cannot read photos/{name}: " in result.stderr for name in links)


def test_photos_are_found_1200_folders_deep_and_what_no_path_reaches_is_listed(photos, predict):
    nest(photos / "n01440764", 1200)
    nest(photos / "n01751748", 20, "d" * 250)
    assert "File name too long" in succeed(*PREPARE).stderr
    assert prepared_names().count("deep.jpg") == 1
    assert len(json.loads(run(*predict, photos).stdout)) == 10


def test_the_source_and_the_output_may_lie_1200_folders_deep(photos):
    Path("top").mkdir()
    nest("top", 1200)
    shutil.move(photos, "top/" + "d/" * 1200)
    succeed(*PREPARE, "--imagenet", "top", "--out", out := "o/" * 1200)
    assert len(open_split(out, "train").classes) == 3


def test_and_so_may_a_member_of_an_archive():
    Path("photos.zip").write_bytes(zipped(train_tree(3) | {"n01440764/" + "d/" * 1200 + "deep.jpg": photo(0)}))
    succeed(*PREPARE, "--imagenet", "photos.zip")
    assert "deep.jpg" in prepared_names()


def test_classes_whose_names_differ_by_an_escaped_byte_stay_two(photos):
    for folder, name in zip(sorted(photos.iterdir()), [b"caf\xe9", rb"caf\udce9", rb"caf\\udce9"], strict=True):
        folder.rename(photos / os.fsdecode(name))
    succeed(*PREPARE)
    split = open_split("prepared", "train")
    assert (len(set(split.classes)), len(set(split.class_names)), len(set(split.labels))) == (3, 3, 3)
    assert "Kept the work" in succeed(*PREPARE).stderr


def test_an_output_that_links_to_itself_is_refused_by_name(tiny_set, tiny_run):
    Path("loop.csv").symlink_to("loop.csv")
    evaluate = ["eval", "--cpu", "--data", tiny_set, "--weights", tiny_run / "best.h5", "--predictions", "p.csv"]
    for words in (
        [*PREPARE, "--out", "loop.csv"],
        [*PREPARE, "--out", "loop.csv/set"],
        [*evaluate, "--per-class", "loop.csv"],
        train_words(tiny_set, "loop.csv"),
    ):
        assert "goes through a link that leads to itself" in refusal(*words)


def test_a_name_that_the_terminal_cannot_show_is_escaped(photos, predict):
    Path("猫é.jpg").write_bytes(photo(0))
    words = [word for word in predict if word != "--json"]
    shown = subprocess.check_output([*PROGRAM, *words, "猫é.jpg"], env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert shown.decode("latin-1").splitlines()[0] == "\\u732bé.jpg"


def test_with_standard_error_closed_the_json_stays_clean(photos, predict):
    result = subprocess.run(
        [*PROGRAM, *predict, photos, "gone.jpg"], stdout=subprocess.PIPE, preexec_fn=lambda: os.close(2)
    )
    assert (result.returncode, len(json.loads(result.stdout))) == (1, 9)


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", "2>/dev/full"])
def test_training_goes_on_with_nowhere_to_talk(redirection, tiny_set):
    words = train_words(tiny_set, "run", "--steps", 7)
    subprocess.run(["sh", "-c", f'exec "$@" {redirection}', "sh", *PROGRAM, *words], check=True)
    assert read_weights(Path("run/last.h5")).step == 7
