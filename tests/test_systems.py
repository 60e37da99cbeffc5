"""What must hold on every system, and is easily lost on Windows. `make test-windows` runs these there."""

import csv
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from alexnet_cupy import load, system
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.files import atomic
from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset.examples import draw_photos
from alexnet_cupy.training import checkpointer
from tests.commands import ROOT, assert_same_run, before_call, finish, refusal, run, start, succeed, train_words
from tests.marks import windows_only
from tests.nets import TINY_FILE

DRAWS_CURVES = True
NAMES = ["кошка", "猫", "γάτα", "kočka", "قطة", "बिल्ली", "mèo", "🐈"]
PHOTOS, RUN = "фото [1]", "実験 1"


def command(*words, **options):
    """A real process, whose output goes to a pipe."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    words = [sys.executable, "-m", "alexnet_cupy.cli", *map(str, words)]
    return subprocess.run(words, env=environment, capture_output=True, encoding="utf-8", timeout=300, **options)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder with photos and a run, whose names are in no one code page."""
    folder = tmp_path_factory.mktemp("work")
    draw_photos(folder / PHOTOS, 32, train=10, val=2)
    for split in (folder / PHOTOS).iterdir():
        for figure, name in zip(sorted(split.iterdir()), NAMES, strict=True):
            figure.rename(split / name)
    result = command(*train_words(PHOTOS, RUN, "--epochs", 2), cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder


def test_every_command_keeps_names_that_are_outside_the_code_page(work, monkeypatch, user_cache):
    monkeypatch.chdir(work)
    photo, net = Path(PHOTOS, "val", "猫", "0000.jpg"), ("--weights", RUN)
    assert "кошка" in succeed("prepare", "--imagenet", PHOTOS, "--size", 28, "--raw", "--out", "набор").stdout
    for words in [
        train_words("набор", "второй", "--epochs", 1),
        ("adapt", "--data", PHOTOS, *net, "--run", "третий"),
        ("eval", *net, "--per-class", "классы.csv"),
        ("predict", PHOTOS, *net, "--csv", "ответы.csv"),
        ("features", PHOTOS, *net, "--layers", "conv1", "--out", "признаки.h5"),
        ("neighbours", photo, *net, "--figure", "соседи.png"),
        *[("show", view, photo, *net) for view in ("maps", "focus")],
        *[("show", *view, *net) for view in (["units", "conv1"], ["mistakes"])],
        ("show", "batch", "--data", PHOTOS, "--model", TINY_FILE),
        ("dump-filters", "conv1", *net),
        ("compare", RUN, "второй"),
        ("report", RUN, "--out", "отчёт.html"),
        ("export", *net, "--out", "сеть.safetensors"),
        ("export", *net, "--out", "сеть.onnx"),
        ("import", "сеть.onnx", "--out", "сеть.h5"),
        ("info", "набор"),
        ("check", "--cpu"),
        ("bench", "--cpu", "--model", TINY_FILE, "--data", "набор"),
    ]:
        succeed(*words)

    assert sorted(load("сеть.h5", "cpu").classes) == sorted(load("третий/best.h5", "cpu").classes) == sorted(NAMES)
    with Path("классы.csv").open(encoding="utf-8") as table:
        assert {row["name"] for row in csv.DictReader(table)} == set(NAMES)
    for file in ("ответы.csv", "отчёт.html"):
        assert all(name in Path(file).read_text(encoding="utf-8") for name in NAMES)
    printed = command("predict", photo, *net, "--top", 8).stdout
    assert all(name in printed for name in NAMES), printed
    assert not [*work.rglob("*.partial"), *user_cache.rglob("*.h5")]


def test_what_is_stored_means_the_same_on_another_system(work, tmp_path):
    succeed("prepare", "--imagenet", work / PHOTOS, "--size", 8, "--out", tmp_path / "set")
    assert "val/猫/0000.jpg" in open_split(tmp_path / "set", "val").paths
    paths = json.loads((work / RUN / "data-path.json").read_bytes())
    assert (paths["from_run"], "val/猫/0000.jpg" in paths["photos"]) == (f"../{PHOTOS}", True)


def test_a_run_finds_its_data_on_another_drive(tmp_path):
    """Under Wine, the clone is on Z: and temporary files are on C:."""
    photos = ROOT / "tests/released/v1/prepared"
    succeed(*train_words(photos, tmp_path / "run", "--steps", 1, "--model", photos.with_name("model.toml")))
    assert "top-1 error" in succeed("eval", "--weights", tmp_path / "run").stdout


def test_no_folder_above_the_run_is_in_its_log(work, tmp_path):
    succeed(*train_words(work / PHOTOS, tmp_path / "run", "--epochs", 1))
    log = (tmp_path / "run/run.log").read_text(encoding="utf-8")
    assert (PHOTOS in log, work.parent.name in log) == (True, False)


@pytest.mark.parametrize("content", [b"not HDF5", b"", 3000], ids=["text", "empty", "cut short"])
def test_a_file_that_hdf5_cannot_open_ends_a_process_with_status_1(content, tiny_run, tmp_path):
    bad = tmp_path / "bad.h5"
    bad.write_bytes((tiny_run / "best.h5").read_bytes()[:content] if isinstance(content, int) else content)
    words = ("info", bad) if content else ("export", "--weights", bad, "--out", tmp_path / "net.onnx")
    result = command(*words)
    assert (result.returncode, result.stderr.count("\n"), "is damaged" in result.stderr) == (1, 1, True), result.stderr


@pytest.mark.parametrize("name", ["index.h5", "train-00000.h5"])
def test_so_does_a_set_with_such_a_file(name, tiny_set, tmp_path):
    (tmp_path / "set").mkdir()
    for path in tiny_set.glob("*.h5"):
        (tmp_path / "set" / path.name).write_bytes(b"not HDF5" if path.name == name else path.read_bytes())
    result = command(*train_words(tmp_path / "set", tmp_path / "run"))
    assert (result.returncode, f"{name} is damaged" in result.stderr) == (1, True), result.stderr


# Files that are open


@pytest.fixture(scope="module")
def undisturbed(tiny_set, tmp_path_factory):
    succeed(*train_words(tiny_set, folder := tmp_path_factory.mktemp("undisturbed"), "--epochs", 6))
    return folder


def test_a_run_and_its_readers_never_fail_each_other(tiny_set, tmp_path, undisturbed):
    words = train_words(tiny_set, tmp_path, "--epochs", 6)
    succeed(*words, "--steps", 5)
    trainer, steps = start(words, save_seconds=0), set()
    while trainer.poll() is None:
        steps.add(read_weights(tmp_path / "last.h5").step)
        succeed("info", tmp_path)
    assert finish(trainer)[0] == 0
    assert len(steps) > 1
    assert_same_run(tmp_path, undisturbed)


@pytest.mark.parametrize("name", ["last.h5", "previous.h5", "filter_history.h5"])
def test_training_goes_on_while_a_viewer_keeps_a_file_open(name, tiny_set, tmp_path, undisturbed, monkeypatch):
    """It is opened before the first step, and closed only at the last."""
    words, viewer = train_words(tiny_set, tmp_path, "--epochs", 6), []
    succeed(*words, "--steps", 10)
    monkeypatch.setattr(checkpointer, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(checkpointer, "SECONDS_TO_WRITE", 0.5)
    monkeypatch.setattr(atomic, "SECONDS_TO_WAIT", 0)
    before_call(monkeypatch, Network, "train", 1, lambda: viewer.append((tmp_path / name).open("rb")))
    before_call(monkeypatch, Network, "train", 20, lambda: viewer.pop().close())
    succeed(*words)
    assert_same_run(tmp_path, undisturbed)


def test_logs_that_stay_open_stop_nothing_and_are_made_good_later(tiny_set, tmp_path, undisturbed, monkeypatch):
    words = train_words(tiny_set, tmp_path, "--epochs", 6)
    succeed(*words, "--steps", 10)
    monkeypatch.setattr(atomic, "SECONDS_TO_WAIT", 0)
    with (tmp_path / "metrics.jsonl").open("rb"), (tmp_path / "curves.png").open("rb"):
        log = succeed(*words).stderr
    assert log.count("is not kept up to date") == 2 * system.OPEN_FILES_ARE_FIXED
    succeed(*words)
    assert_same_run(tmp_path, undisturbed)


@windows_only
def test_a_run_says_what_it_waits_for_before_it_starts(tiny_set, tmp_path, undisturbed, monkeypatch):
    words = train_words(tiny_set, tmp_path, "--epochs", 6)
    succeed(*words, "--steps", 10)
    monkeypatch.setattr(atomic, "SECONDS_BEFORE_WARNING", 0)
    before_call(monkeypatch, time, "sleep", 2, (tmp_path / "best.h5").open("rb").close)
    assert succeed(*words).stderr.startswith(f"Warning: Waiting to replace {tmp_path / 'best.h5'}, which another")
    assert_same_run(tmp_path, undisturbed)


@windows_only
def test_an_output_that_is_open_is_refused_before_the_work_and_stays(tiny_set, tiny_run, tmp_path, monkeypatch):
    words = ("eval", "--weights", tiny_run, "--per-class", table := tmp_path / "classes.csv")
    succeed(*words)
    with table.open("rb") as spreadsheet:
        threading.Timer(0.5, spreadsheet.close).start()
        succeed(*words)
    before = table.read_bytes()
    monkeypatch.setattr(atomic, "SECONDS_TO_WAIT", 0)
    with table.open("rb"):
        result = run(*words)
    assert result.output == f"Error: {table} is open in another program. Close it there, and repeat the command.\n"
    assert (list(tmp_path.iterdir()), table.read_bytes()) == ([table], before)


# The shell


@windows_only
def test_wildcards_are_expanded_but_brackets_and_layouts_are_not(work, tmp_path, monkeypatch):
    monkeypatch.chdir(work)
    printed = succeed("predict", rf"{PHOTOS}\val\猫\*.jpg", "--weights", RUN).stdout
    assert re.findall(r"\d{4}\.jpg", printed) == ["0000.jpg", "0001.jpg"]
    monkeypatch.chdir(PHOTOS)
    assert "one class" not in refusal("prepare", "--imagenet", ".", "--layout", "*/*", "--out", tmp_path / "set")


@windows_only
def test_slips_at_the_prompt_are_named(work):
    line = f'{system.quote(sys.executable)} -m alexnet_cupy.cli predict "{PHOTOS}\\" --weights "{RUN}"'
    result = subprocess.run(line, shell=True, cwd=work, capture_output=True, encoding="utf-8")
    assert (result.returncode, result.stderr.endswith(f"Remove the \\ after {PHOTOS}.\n")) == (1, True), result.stderr
    assert "No file matches gone\\*.png" in refusal("predict", "gone\\*.png", "--weights", work / RUN)
    assert system.expand_wildcards("what?") + system.expand_wildcards('12" disc') == ["what?", '12" disc']


def test_a_command_that_is_offered_can_be_pasted_into_the_shell():
    words = ["{split}/{class}/* !old (2)", RUN, "a&b", "run/best.h5"]
    echo = " ".join(map(system.quote, [sys.executable, "-c", "import sys; print(ascii(sys.argv[1:]))", *words]))
    assert subprocess.check_output(echo, shell=True, encoding="utf-8").strip() == ascii(words)


@windows_only
def test_replicas_are_refused_with_the_cause(tiny_set, tmp_path):
    assert "Linux or WSL" in refusal(*train_words(tiny_set, tmp_path, "--gpus", 0, 1, 2, 3))
