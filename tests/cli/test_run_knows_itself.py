"""A run folder is enough: it has its weights, the way to its data, its log and its time."""

import json
import logging
import os
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import alexnet_cupy
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.figures.drawing import caption
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.pipelines.dataset.images import Images
from alexnet_cupy.training import loop
from alexnet_cupy.training.health import warn_of_too_few_photos
from alexnet_cupy.training.run_log import recording
from tests.commands import refusal, succeed, train_words
from tests.marks import posix_only
from tests.nets import TINY, TINY_FILE, assert_close, save_random_weights
from tests.pipelines.photos import photo


@pytest.fixture(autouse=True)
def _beside_some_photos(tiny_set, tmp_path, monkeypatch):
    shutil.copytree(tiny_set.parent / "photos", tmp_path / "work/photos")
    monkeypatch.chdir(tmp_path / "work")


def scored(*words):
    """The data that `eval` chose."""
    return succeed("eval", "--cpu", *words).stdout.splitlines()[0].rpartition(" of ")[2]


def log_of(run):
    lines = Path(run, "run.log").read_text(encoding="utf-8").splitlines()[1:]
    return [re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  (.*)", line)[1] for line in lines]


def test_bare_commands_after_adapt(tiny_set):
    save_random_weights(Path("pretrained.h5"), TINY)
    shutil.copytree(tiny_set, "prepared")
    adapted = succeed("adapt", "--cpu", "--data", "photos", "--weights", "pretrained.h5")
    assert adapted.stdout.splitlines()[0] in log_of("run")
    assert "Next: `alexnet-cupy predict PHOTO`, or `alexnet-cupy report run`." in adapted.stderr
    assert (scored(), scored("--data", "prepared")) == ("photos", "prepared")
    assert scored("--weights", shutil.copy("run/best.h5", "alone.h5")) == "prepared"
    shutil.rmtree("prepared")
    assert str(Path("photos/val")) in succeed("show", "mistakes", "--cpu").stdout
    assert "on 40 photos" in succeed("show", "units", "conv1", "--cpu").stdout
    succeed("report", "--cpu")
    assert "Paths are relative to photos." in Path("report.html").read_text(encoding="utf-8")
    assert "batch.png" in succeed("show", "batch").stdout
    assert "disc" in succeed("neighbours", "photos/train/disc/0000.jpg", "--cpu").stdout.splitlines()[1]


@posix_only
def test_the_data_is_found_when_things_move(tiny_set, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("alexnet_cupy"), "propagate", False)  # xdist cannot pass on such a name
    name = Path("photos").rename("caf\udce9 photos")
    succeed(*train_words(name, "run", "--epochs", 1))
    monkeypatch.chdir(shutil.move(tmp_path / "work", tmp_path / "moved"))
    assert scored() == "caf\\udce9 photos"
    monkeypatch.chdir(tmp_path)
    assert scored("--weights", "moved/run/last.h5") == "moved/caf\\udce9 photos"
    monkeypatch.chdir("moved")
    run = shutil.move("run", "runs/first")
    assert scored("--weights", run) == "caf\\udce9 photos"

    name.rename("renamed")
    shutil.copytree("renamed", name)  # other data, as far as the run can tell
    assert "so one of the two has moved. Give --data." in refusal("eval", "--weights", run)
    assert "already reached" in succeed(*train_words("renamed", run, "--epochs", 1)).stderr
    assert scored("--weights", run) == "renamed"
    succeed(*train_words(tiny_set, "other", "--epochs", 1))
    assert f"learnt from renamed and {tiny_set}. Choose one" in refusal("eval", "--weights", run, "other")
    shutil.copytree(tiny_set, "prepared")
    assert scored("--weights", run, "other") == "prepared"
    Path(run, "data-path.json").write_text("[]")
    assert "data-path.json is damaged. Give --data" in refusal("eval", "--weights", run)


def test_an_archive_in_the_current_folder_is_named_once_in_a_path():
    shutil.make_archive("photos", "tar", base_dir="photos")
    succeed(*train_words("photos.tar", "run", "--epochs", 1))
    assert succeed("show", "mistakes", "--cpu").stdout.splitlines()[1].startswith(str(Path("photos.tar/photos/val")))


def test_nets_of_two_sizes_are_scored_together_only_on_photos(tiny_run, tiny_set):
    larger = TINY.model_copy(update={"input": TINY.input.model_copy(update={"size": 32})})
    save_random_weights(Path("larger.h5"), larger, read_weights(tiny_run / "best.h5").classes)
    assert "takes 32-pixel images" in refusal("eval", "--cpu", "--weights", tiny_run, "larger.h5", "--data", tiny_set)
    words = ["eval", "--cpu", "--data", "photos", "--json", "--weights"]
    alone = [json.loads(succeed(*words, net).stdout)["members"][0] for net in (tiny_run, "larger.h5")]
    assert json.loads(succeed(*words, tiny_run, "larger.h5").stdout)["members"] == alone


def test_a_run_inside_its_photos_is_not_taken_for_labels(monkeypatch):
    monkeypatch.chdir("photos/train")
    succeed(*train_words(".", "run", "--steps", 1))
    assert "Continuing" in succeed(*train_words(".", "run", "--epochs", 4)).stderr
    assert scored() == "."


def test_a_glob_of_run_folders_gives_each_member_and_the_ensemble_in_one_pass(tiny_set, monkeypatch):
    for seed, run in enumerate(runs := ["seed-0", "seed-1", "seed-2"]):
        succeed(*train_words(tiny_set, run, "--seed", seed, "--epochs", 3))
    words = ["eval", "--cpu", "--split", "train", "--weights"]
    alone = [json.loads(succeed(*words, run, "--json").stdout) for run in runs]
    files, reads, read = [str(Path(run, "best.h5")) for run in runs], count(), Images.each
    monkeypatch.setattr(Images, "each", lambda *of: (next(reads), read(*of))[1])
    together = json.loads(succeed(*words, *runs, "--json").stdout)
    assert (together["weights"], next(reads)) == (files, 1)
    assert together["members"] == [
        {"weights": file, "top1_error": own["top1_error"], "top5_error": own["top5_error"]}
        for file, own in zip(files, alone, strict=True)
    ]

    errors = np.array([own["top1_error"] for own in alone])
    first, *members, spread = succeed(*words, *runs).stdout.splitlines()
    assert first.startswith(f"top-1 error {together['top1_error']:.1%}")
    assert [(line.split()[2], line.split()[-1]) for line in members] == list(
        zip(map("{:.1%}".format, errors), files, strict=True)
    )
    assert errors.std() and spread.startswith(f"top-1 error {errors.mean():.1%} ± {errors.std(ddof=1):.1%}, top-5")
    assert succeed(*words[:-1], f"--weights={runs[0]}", *runs[1:]).stdout.startswith(first)
    assert f"no photos{os.sep}best.h5" in refusal(*words, *runs, "photos")
    assert succeed(*words, *runs).stderr.count("Running on") == 1  # they share their devices

    discs, repeated = "photos/val/disc", [word for file in files for word in ("--weights", file)]
    expected = succeed("predict", "--cpu", *repeated, discs).stdout
    assert succeed("predict", "--cpu", "--weights", *runs, discs).stdout == expected
    assert succeed("predict", "--cpu", discs, "--weights", *files).stdout == expected


def test_every_kind_of_weights_may_be_a_run_folder(tiny_run):
    assert f"{tiny_run / 'best.h5'}, for the" in succeed("export", "--weights", tiny_run).stdout
    assert f"{tiny_run / 'best.h5'}, at step" in succeed("dump-filters", "conv1", "--weights", tiny_run).stdout
    assert alexnet_cupy.load(tiny_run, "cpu").classes == read_weights(tiny_run / "best.h5").classes
    assert "Before training" in succeed("train", "--cpu", "--data", "photos", "--init", tiny_run, "--steps", 1).stderr


def test_the_log_has_every_sitting_and_the_next_command_works():
    words = train_words("photos", run := "my run", "--epochs", 2)
    first, second = succeed(*words, "--steps", 7), succeed(*words)
    *said, advice = second.stderr.splitlines()
    assert log_of(run) == [*first.stderr.splitlines(), *first.stdout.splitlines(), *said, *second.stdout.splitlines()]
    assert "Next" not in first.stderr
    evaluate, report = (shlex.split(command)[1:] for command in re.findall("`(.*?)`", advice))
    assert (f"my run{os.sep}best.h5, ten crops" in succeed(*evaluate, "--cpu").stdout, report) == (
        True,
        ["report", run],
    )

    before = log_of(run)
    refusal(*words, "--seed", 5)
    assert log_of(run) == before
    error = refusal(*train_words("photos", "diverged", "--lr", 1e9))
    assert log_of("diverged")[-1] == error


def test_a_log_of_the_users_own_is_left_alone():
    Path("run").mkdir()
    Path("run/run.log").write_text("mine\n")
    succeed(*train_words("photos", "run", "--epochs", 1))
    assert Path("run/run.log").read_text(encoding="utf-8") == "mine\n"


def test_runs_on_two_threads_keep_their_own_logs(tiny_set):
    with ThreadPoolExecutor(2) as threads:
        train = lambda n: alexnet_cupy.train(tiny_set, model=TINY_FILE, run=str(n), epochs=n, cpu=True)  # noqa: E731
        list(threads.map(train, (3, 5)))
    for epochs in (3, 5):
        found = [line.split()[1] for line in log_of(str(epochs)) if line.startswith("epoch")]
        assert found == [f"{epoch}/{epochs}" for epoch in range(1, epochs + 1)]


def test_the_log_does_not_swallow_the_warnings_of_a_program_without_handlers(monkeypatch, capsys):
    logger = logging.getLogger("alexnet_cupy")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", False)
    with recording():
        logger.warning("look")
    assert (capsys.readouterr().err, logger.handlers) == ("look\n", [])


@pytest.mark.parametrize("is_older", [False, True])
def test_elapsed_time_adds_up_the_sittings_and_not_the_breaks(is_older, tiny_set, monkeypatch):
    clock, train = SimpleNamespace(now=0), loop.Network.train

    def step_of_a_minute(*arguments):
        clock.now += 60
        train(*arguments)

    monkeypatch.setattr(loop.Network, "train", step_of_a_minute)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now))
    words = train_words(tiny_set, "run", "--epochs", 3)
    succeed(*words, "--steps", 7)
    if is_older:
        with h5py.File("run/last.h5", "r+") as file:
            file.attrs["state"] = re.sub(r'"elapsed_seconds":[^,]*,', "", file.attrs["state"].decode())
    clock.now += 1e6
    succeed(*words)
    lines = map(json.loads, Path("run/metrics.jsonl").read_text(encoding="utf-8").splitlines())
    assert [line.get("elapsed_seconds") for line in lines] == [None if is_older else 300, 600, 900]


def test_each_cards_memory_is_printed_once(machine, tiny_set):
    for run, ids in (("two", (0, 1)), ("one", (0, 0))):
        log = succeed(*train_words(tiny_set, run, "--gpus", *ids, "--steps", 1)).stderr
        found = re.findall(r"GPU (\d) has [1-9][\d.]* [kM]B of its 17.2 GB of memory in use", log)
        assert found == sorted(set(map(str, ids)))
    assert "memory in use" not in succeed(*train_words(tiny_set, "cpu", "--steps", 1)).stderr


@pytest.mark.parametrize(
    ("model", "photos", "warns"), [("alexnet", 300, True), ("alexnet", 9469, False), ("mini", 300, False)]
)
def test_a_large_net_on_few_photos_points_to_adapt(model, photos, warns, caplog):
    warn_of_too_few_photos(read_model(model), 10, photos)
    assert ("`alexnet-cupy adapt`" in caplog.text) == warns


@pytest.mark.parametrize(
    ("name", "letters", "short"),
    [
        ("cassette player", 15, "cassette player"),
        ("cassette player", 14, "…player"),
        ("German short-haired pointer", 18, "German …pointer"),
        ("runs/alexnet-without-lrn", 20, "runs/…without-lrn"),
        ("Pneumonoultramicroscopic", 11, "Pneum…copic"),
        ("Pneumonoultramicroscopic 2", 11, "Pneum…pic 2"),
    ],
)
def test_names_are_cut_between_words(name, letters, short):
    assert caption(name, letters) == short


def test_info_describes_the_weights_that_the_other_commands_use(tiny_set):
    succeed(*train_words(tiny_set, "run", "--steps", 7))
    first, second, *_ = succeed("info", "run").stdout.splitlines()
    assert (first, second) == (f"{Path('run/best.h5')}: weights at step 5", "the run has reached step 7 of 20")
    for name in ("best.h5", "last.h5"):
        Path("run", name).unlink()
    assert all("previous.h5" in succeed(*words).stdout for words in (["info", "run"], ["eval", "--cpu"], ["export"]))


@pytest.mark.parametrize("loss", ["emptied", "a class gone", "a shard gone", "replaced by an unfinished set"])
def test_one_runs_missing_data_does_not_stop_a_report(loss, tiny_set, tiny_run):
    data = Path(shutil.copytree(tiny_set if loss == "a shard gone" else "photos", "data"))
    succeed(*train_words(data, "run", "--epochs", 1))
    shutil.rmtree({"a class gone": data / "train/disc", "a shard gone": "photos"}.get(loss, data))
    data.mkdir(exist_ok=True)
    (data / "val-00000.h5").unlink(missing_ok=True)
    if loss.startswith("replaced"):
        shutil.copy(tiny_set / "val-00000.h5", data)
    assert "run: What needs its photos is left out" in succeed("report", "run", tiny_run, "--cpu").stderr
    assert Path("report.html").read_text("utf-8").count("what it confuses") == 1


@pytest.mark.parametrize("has_a_list", [True, False])
def test_changed_photos_are_named_with_a_command_that_goes_on(has_a_list):
    words = train_words("photos", "my run", "--steps", 7, "--lr", 1e-7, "--balance")
    succeed(*words)
    if not has_a_list:
        Path("my run/data-path.json").unlink()
    Path("photos/train/disc/0001.jpg").unlink()
    Path("photos/val/ring/0000.jpg").replace("photos/train/ring/added.jpg")
    Path("photos/train/cross/0002.jpg").write_bytes(photo(0))
    error = refusal(*words).replace("\\", "/")
    if has_a_list:
        assert (
            "new: train/ring/added.jpg; gone: train/disc/0001.jpg, val/ring/0000.jpg; changed: train/cross/0002"
            in error
        )
    else:
        assert "new to it: train/cross/0002.jpg, train/ring/added.jpg" in error
    succeed(*shlex.split(re.search("`alexnet-cupy (.*)`", error)[1]), "--cpu", "--steps", 0)
    assert_close(*(read_weights(Path(run, "last.h5")).weights for run in ("my run", "my run-2")), 0)
    settings = read_weights(Path("my run-2/last.h5")).settings
    assert (settings.lr, settings.balance) == (1e-7, True)
