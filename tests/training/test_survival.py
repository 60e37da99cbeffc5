"""Faults injected into real processes."""

import random
import signal
import subprocess
import sys

import h5py
import pytest

from alexnet_cupy import system
from alexnet_cupy.checkpoint.weights_file import read_weights
from tests.commands import KILLED, assert_same_run, finish, metrics, refusal, start, succeed, train_words
from tests.marks import posix_only


@pytest.fixture(scope="module")
def undisturbed(tiny_set, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    succeed(*train_words(tiny_set, folder))
    return folder


@pytest.mark.parametrize(
    "flags",
    [
        ("--loader", "pillow", "--schedule", "plateau"),
        ("--loader", "dali", "--no-cache", "--schedule", "cosine"),
        pytest.param(("--gpus", "0", "1", "--loader", "dali", "--no-cache"), marks=pytest.mark.gpu),
        pytest.param(("--gpus", "0", "--loader", "pillow", "--precision", "fp16"), marks=pytest.mark.gpu),
    ],
    ids=" ".join,
)
def test_killed_at_random_moments_it_ends_bit_for_bit_the_same(flags, tiny_set, tmp_path, request):
    gpus = request.getfixturevalue("gpus") if "--gpus" in flags else []
    flags = [str(gpus[1]) if flag == "1" else flag for flag in flags]

    def words(name):
        return train_words(tiny_set, tmp_path / name, "--epochs", 6, "--batch-size", 9, *flags)

    assert finish(start(words("whole")))[0] == 0
    chance, steps = random.Random(" ".join(flags)), set()
    # A checkpoint holds 23 arrays, and the filters' history one more;
    # the first kill comes once one is whole, and not at an epoch's end.
    moments = [("step", 4), ("array", chance.randint(24, 70)), ("sync", chance.randint(2, 14))]
    for moment in [*moments, ("validation", chance.randint(1, 2)), ("step", chance.randint(3, 7))]:
        faults = {"kill_at": moment, "save_seconds": 0, "draws": "plateau" in flags}
        assert finish(start(words("killed"), **faults))[0] == KILLED
        steps.add(read_weights(tmp_path / "killed/last.h5").step)
    assert any(step % 5 for step in steps), "no kill left a checkpoint in mid-epoch"

    status, log = finish(start(words("killed")))
    assert (status, "Continuing from step" in log) == (0, True)
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
    assert not list(tmp_path.glob("killed/.*.partial"))
    with (
        h5py.File(tmp_path / "killed/filter_history.h5") as ours,
        h5py.File(tmp_path / "whole/filter_history.h5") as whole,
    ):
        assert ours["filters"][()].tolist() == whole["filters"][()].tolist()
    assert [line["epoch"] for line in metrics(tmp_path / "killed")] == [1, 2, 3, 4, 5, 6]


def test_killed_between_the_last_checkpoint_and_its_other_files(tiny_set, tmp_path):
    words = train_words(tiny_set, tmp_path / "killed", "--epochs", 1)
    last_sync = 4 if sys.platform == "win32" else 6  # of the third file; on Windows, none follows a rename
    assert finish(start(words, kill_at=("sync", last_sync)))[0] == KILLED
    assert not (tmp_path / "killed/best.h5").exists()
    assert "already reached step 5" in succeed(*words).stderr
    succeed(*train_words(tiny_set, tmp_path / "whole", "--epochs", 1))
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


@pytest.mark.parametrize(
    ("name", "place", "arrival", "step"),
    [("SIGINT", "step", 10, 10), ("SIGBREAK", "validation", 3, 10)]
    if sys.platform == "win32"
    else [
        ("SIGTERM", "step", 7, 7),
        ("SIGINT", "step", 10, 10),
        ("SIGUSR1", "validation", 3, 10),
        ("SIGHUP", "step", 2, 2),
    ],
)
def test_a_signal_finishes_the_step_and_saves(name, place, arrival, step, tiny_set, tmp_path, undisturbed):
    words = train_words(tiny_set, tmp_path)
    status, log = finish(start(words, signal_at=(name, place, arrival)))
    assert (status, f"Stopped by {name}" in log) == (128 + signal.Signals[name], True)
    assert read_weights(tmp_path / "last.h5").step == step
    succeed(*words)
    assert_same_run(tmp_path, undisturbed)


@pytest.mark.parametrize("name", [*(kind.name for kind in system.STOP_SIGNALS[:2]), "SIGINT"])
def test_a_signal_during_start_up(name, tiny_set, tmp_path):
    """Ctrl-C leaves no run behind, since the command may have been a slip."""
    script = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # even if the tests run in the background
sys.addaudithook(lambda event, what: event == "import" and what[0] == "numpy" and signal.raise_signal(signal.{name}))
from alexnet_cupy.cli.main import main
main()"""
    words = [sys.executable, "-c", script, *train_words(tiny_set, tmp_path / "run")]
    status, log = finish(subprocess.Popen(words, stderr=subprocess.PIPE, text=True))
    assert (status, "Stopped" in log, "epoch 1" in log) == (128 + signal.Signals[name], True, False)
    if name == "SIGINT":
        assert not list(tmp_path.iterdir())
    else:
        assert read_weights(tmp_path / "run/last.h5").step == 0


@posix_only
def test_a_full_disk_leaves_the_last_good_file_whole(tiny_set, tmp_path, undisturbed):
    words = train_words(tiny_set, tmp_path)
    succeed(*words, "--steps", 7)
    good = (tmp_path / "last.h5").read_bytes()
    status, log = finish(start(words, file_limit=len(good) // 2))
    assert status == 1
    assert f"Cannot write {tmp_path / 'last.h5'}" in log.splitlines()[-1]
    assert (tmp_path / "last.h5").read_bytes() == good
    assert not list(tmp_path.glob(".*.partial"))
    succeed(*words)
    assert_same_run(tmp_path, undisturbed)


def test_readers_are_welcome_a_second_trainer_is_not_and_a_dead_one_does_not_block(tiny_set, tmp_path, undisturbed):
    words = train_words(tiny_set, tmp_path)
    trainer = start(words, hold_at=("array", 50))  # with its second checkpoint half written
    try:
        assert trainer.stdout.readline() == "held\n"
        assert "Another `train` is using" in refusal(*words)
        assert "weights at step 5" in succeed("info", tmp_path).stdout
        succeed("dump-filters", "conv1", "--weights", tmp_path / "last.h5", "--out", tmp_path / "conv1.png")
    finally:
        trainer.kill()
        finish(trainer)
    succeed(*words)
    assert_same_run(tmp_path, undisturbed)


def _flip_a_bit(path):
    data = bytearray(path.read_bytes())
    weights = read_weights(path).weights["fc6"]["weight"]
    data[data.index(weights[0, :4].tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        _flip_a_bit,
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.write_bytes(b""),
        lambda path: path.unlink(),
    ],
    ids=["one bit", "truncated", "empty", "deleted"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, tiny_set, tmp_path, undisturbed):
    words = train_words(tiny_set, tmp_path)
    succeed(*words, "--steps", 12)
    damage(tmp_path / "last.h5")
    log = succeed(*words, "--steps", 11).stderr
    assert "Warning: " in log
    assert "previous.h5, from step 10" in log
    assert read_weights(tmp_path / "previous.h5").step == 10
    succeed(*words)
    assert_same_run(tmp_path, undisturbed)


def test_divergence_stops_the_run_and_spares_the_checkpoint(tiny_set, tmp_path):
    words = train_words(tiny_set, tmp_path)
    succeed(*words, "--steps", 5)
    good = (tmp_path / "last.h5").read_bytes()
    status, log = finish(start([*words, "--lr", "1e9"]))
    assert status == 1
    assert log.splitlines()[-1].startswith("Error: Training diverged: the loss is ")
    assert "step 5 is sound, and is kept. Run the command again with a lower learning rate, such as --lr 0.01." in log
    assert (tmp_path / "last.h5").read_bytes() == good
    succeed(*words)


def test_weights_that_overflow_in_the_last_step_are_not_saved(tiny_set, tmp_path):
    assert "the weights are not finite at step 1" in refusal(
        *train_words(tiny_set, tmp_path, "--lr", 1e300, "--steps", 1)
    )
    assert not (tmp_path / "last.h5").exists()


@pytest.mark.parametrize("loader", ["pillow", "dali"])
def test_a_feed_that_fails_ends_the_run_with_its_cause(loader, tiny_set, tmp_path):
    status, log = finish(
        start(train_words(tiny_set, tmp_path, "--loader", loader, "--epochs", 50), read_fails_after=600)
    )
    assert status == 1
    assert "cannot be read (Input/output error)" in log.splitlines()[-1]
    assert read_weights(tmp_path / "last.h5").step >= 5
