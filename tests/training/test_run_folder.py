"""Where a run writes, how often, and what it says of its files."""

import os
import shutil
import time
from itertools import count

import pytest
from matplotlib.figure import Figure

from alexnet_cupy.checkpoint.state import Epoch
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.files import hdf5
from alexnet_cupy.network.network import Network
from alexnet_cupy.training import checkpointer
from alexnet_cupy.training.checkpointer import Checkpointer
from tests.commands import assert_same_run, before_call, metrics, refusal, succeed, train_words
from tests.marks import posix_only
from tests.nets import assert_close

DRAWS_CURVES = True


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("owner", "name", "call"), [(Network, "train", 3), (hdf5, "write_array", 30)])
@posix_only
def test_a_moved_run_goes_on_in_its_own_folder(owner, name, call, tiny_set, tiny_run, tmp_path, monkeypatch):
    run, old = tmp_path / "run", tmp_path / "old"
    before_call(monkeypatch, owner, name, call, lambda: (run.rename(old), shutil.copytree(tiny_run, run)))
    result = succeed(*train_words(tiny_set, run, "--epochs", 10))
    assert contents(run) == contents(tiny_run)
    assert contents(old).keys() == contents(tiny_run).keys()
    assert_same_run(old, tiny_run)
    assert result.stdout.startswith(f"{old}/last.h5: step 50")


@pytest.mark.parametrize("deleted", ["folder", "lock"])
@posix_only
def test_a_run_that_loses_its_lock_writes_no_more(deleted, tiny_set, tiny_run, tmp_path, monkeypatch):
    run = tmp_path / "run"

    def take_over():
        shutil.rmtree(run) if deleted == "folder" else (run / ".lock").unlink()
        shutil.copytree(tiny_run, run, dirs_exist_ok=True)

    before_call(monkeypatch, Network, "train", 3, take_over)
    assert "was deleted while this command ran" in refusal(*train_words(tiny_set, run, "--seed", 1))
    assert contents(run) == contents(tiny_run)


def test_where_there_are_no_links_the_previous_checkpoint_is_a_copy(tiny_set, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    succeed(*train_words(tiny_set, tmp_path, "--steps", 7))
    assert [read_weights(tmp_path / name).step for name in ("previous.h5", "last.h5")] == [5, 7]


@pytest.mark.parametrize("flags", [["--model", "mini"], ["--freeze", "nothing"], ["--init", "gone.h5"]], ids=str)
def test_a_refused_train_leaves_nothing(flags, tiny_set, tmp_path):
    refusal(*train_words(tiny_set, tmp_path / "runs/first", *flags))
    refusal(*train_words(tiny_set, tmp_path, *flags))
    assert not list(tmp_path.iterdir())


def test_a_deleted_best_file_is_not_reported(tiny_set, tmp_path):
    words = train_words(tiny_set, tmp_path, "--steps", 7)
    assert "best.h5: epoch 1" in succeed(*words).stdout
    (tmp_path / "best.h5").unlink()
    result = succeed(*words)
    assert ("best.h5" in result.output, "from step 5, have been deleted" in result.stderr) == (False, True)


@pytest.fixture
def spent(monkeypatch):
    """A clock by which a step takes 0.4 s, a weights file 0.5 s and a picture 1 s."""
    seconds = {"train": 0, "create": 0, "savefig": 0}

    def charge(owner, name, cost):
        original = getattr(owner, name)

        def call(*arguments, **options):
            seconds[name] += cost
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, call)

    for cost in ((Network, "train", 0.4), (hdf5, "create", 0.5), (Figure, "savefig", 1)):
        charge(*cost)
    save = Checkpointer.save  # the clock must not run on while the writer's thread works
    monkeypatch.setattr(Checkpointer, "save", lambda folder, *files: (save(folder, *files), folder.wait()))
    monkeypatch.setattr(time, "monotonic", lambda: sum(seconds.values()))
    return seconds


def test_short_epochs_spend_under_a_tenth_on_saving_and_drawing(spent, tiny_set, tmp_path):
    succeed(*train_words(tiny_set, tmp_path, "--epochs", 100, "--schedule", "constant"))
    assert spent["create"] + spent["savefig"] < sum(spent.values()) / 10
    assert spent["savefig"] > 1, "the curves are drawn on the way too"
    assert [line["epoch"] for line in metrics(tmp_path)] == list(range(1, 101))


def test_a_long_epoch_is_saved_though_the_timer_has_just_saved(spent, tiny_set, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "SECONDS_BETWEEN_SAVES", 7)  # after steps 18 and 36 of 40
    succeed(*train_words(tiny_set, tmp_path, "--batch-size", 1, "--steps", 41, "--lr", 1e-4))
    assert read_weights(tmp_path / "previous.h5").step == 40


@pytest.mark.parametrize("precision", ["cpu", "bf16", "fp16"])
def test_an_unsaved_best_epoch_is_kept_all_the_same(precision, spent, tiny_set, tmp_path, gpus):
    flags = ["--epochs", 8, *([] if precision == "cpu" else ["--gpus", *gpus, "--precision", precision])]
    words, until_then = (train_words(tiny_set, tmp_path / name, *flags) for name in ("run", "until then"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Epoch, "deciding_error", lambda epoch, _: float(epoch.step != 20))
        succeed(*words)
    assert read_weights(tmp_path / "run/previous.h5").step == 10
    succeed(*until_then, "--steps", 20)
    assert_close(
        read_weights(tmp_path / "run/best.h5").weights, read_weights(tmp_path / "until then/last.h5").weights, 0
    )


def test_a_better_best_file_from_after_the_checkpoint_is_spared(tiny_set, tiny_run, tmp_path):
    words = train_words(tiny_set, tmp_path, "--epochs", 10)
    succeed(*words, "--steps", 5)
    best = shutil.copy(tiny_run / "best.h5", tmp_path / "best.h5").read_bytes()
    succeed(*words, "--lr", 1e-9)
    assert (tmp_path / "best.h5").read_bytes() == best


def test_a_failure_keeps_an_unsaved_best_epoch_and_draws_the_curves(spent, tiny_set, tmp_path, monkeypatch):
    train, steps = Network.train, count(1)
    monkeypatch.setattr(Network, "train", lambda n, b, s, _, i: train(n, b, s, 1e30 * (next(steps) == 22), i))
    assert "Training diverged" in refusal(*train_words(tiny_set, tmp_path, "--epochs", 6))
    assert [read_weights(tmp_path / name).step for name in ("last.h5", "best.h5")] == [10, 20]
    assert (tmp_path / "curves.png").exists()
