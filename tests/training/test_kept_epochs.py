import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import alexnet_cupy
from alexnet_cupy.checkpoint.run_folder import RunFolder
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.models.weights import initial_weights
from alexnet_cupy.training import checkpointer
from tests.commands import KILLED, assert_same_run, finish, refusal, start, succeed, train_words
from tests.nets import TINY, TINY_FILE, assert_close


def kept(run):
    return {epoch: read_weights(path, with_momentum=True) for epoch, path in RunFolder(run).kept_epochs().items()}


def assert_same_epochs(run, expected, epochs):
    found, expected = kept(run), kept(expected)
    assert list(found) == list(epochs)
    for epoch, file in found.items():
        assert (file.step, len(file.state.history), file.momentum) == (5 * epoch, epoch, None)
        assert_close(file.weights, expected[epoch].weights, 0)


@pytest.fixture(scope="module")
def whole(tiny_set, tmp_path_factory):
    """Like `tiny_run`, but it keeps every epoch, though saves are too dear to be made for their own sake."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpointer, "TIME_SHARE", 1e-9)
        succeed(*train_words(tiny_set, run := tmp_path_factory.mktemp("whole"), "--epochs", 10, "--keep-epochs", "all"))
    return run


def test_they_are_the_weights_of_runs_that_stop_there(whole, tiny_set, tiny_run, tmp_path):
    assert_same_run(whole, tiny_run)
    assert_same_epochs(whole, whole, range(11))
    assert_close(kept(whole)[0].weights, initial_weights(TINY, 8, 0), 0)
    for epoch in (3, 7, 10):
        succeed(*train_words(tiny_set, tmp_path, "--epochs", 10, "--steps", 5 * epoch))
        assert_close(kept(whole)[epoch].weights, read_weights(tmp_path / "last.h5").weights, 0)
    assert not (tmp_path / "epochs").exists()


def test_a_kept_epoch_finds_its_runs_data(whole):
    error = kept(whole)[4].state.history[-1].val_top1_error
    assert f"top-1 error {error:.1%}" in succeed("eval", "--cpu", "--weights", whole / "epochs/4.h5").stdout


def test_on_epoch_can_read_its_epoch(tiny_set, tmp_path):
    steps = []

    def on_epoch(line):
        if line["epoch"] in (1, 3):
            steps.append(read_weights(tmp_path / f"epochs/{line['epoch']}.h5").step)

    alexnet_cupy.train(tiny_set, run=tmp_path, model=TINY_FILE, cpu=True, keep_epochs=np.r_[1, 3], on_epoch=on_epoch)
    assert (steps, list(kept(tmp_path))) == ([5, 15], [1, 3])


def test_no_kill_loses_one_and_the_run_remembers_the_flag(whole, tiny_set, tmp_path):
    words = train_words(tiny_set, tmp_path, "--epochs", 10)
    # The first kill is in the middle of epochs/0.h5, after the checkpoint that it can be made from.
    assert finish(start([*words, "--keep-epochs", "0,2, 5,10"], kill_at=("array", 35)))[0] == KILLED
    assert (read_weights(tmp_path / "last.h5").step, kept(tmp_path)) == (0, {})
    for moment in (("step", 11), ("sync", 16)):
        assert finish(start(words, kill_at=moment))[0] == KILLED
    assert "Warning" not in succeed(*words).stderr.replace("Warning: 40 photos", "")
    assert_same_epochs(tmp_path, whole, [0, 2, 5, 10])
    assert not list(tmp_path.glob("epochs/.*.partial"))


def test_asked_late_it_keeps_what_it_still_can(whole, tiny_set, tmp_path):
    succeed(*train_words(tiny_set, tmp_path, "--epochs", 10, "--steps", 10))
    assert "already past epoch 0, 1," in succeed(*train_words(tiny_set, tmp_path, "--keep-epochs", "all")).stderr
    assert_same_epochs(tmp_path, whole, range(2, 11))


def test_a_run_that_goes_back_replaces_the_epochs_that_it_passes_again(tiny_set, tmp_path):
    succeed(*train_words(tiny_set, tmp_path, "--keep-epochs", "all", "--steps", 10))
    abandoned = kept(tmp_path)[2]
    (tmp_path / "last.h5").write_bytes(b"damaged")
    succeed(*train_words(tiny_set, tmp_path, "--keep-epochs", 4, "--lr", 0.001))
    assert [file.state.history[-1].lr for file in (abandoned, kept(tmp_path)[2])] == [0.01, 0.001]


def test_replicas_keep_them(tiny_set, tmp_path):
    assert finish(start(train_words(tiny_set, tmp_path, "--epochs", 1, "--keep-epochs", "all"), ranks=2))[0] == 0
    assert [file.step for file in kept(tmp_path).values()] == [0, 5]


def test_bad_input(whole, tiny_set, tmp_path, monkeypatch):
    words = train_words(tiny_set, run := tmp_path / "run", "--keep-epochs")
    assert "names 5, but the run's epochs are 0 to 4" in refusal(*words, "1,5")
    for text in ("", "-1", "1.5", "every", "9" * 5000):
        assert "not a list of epochs" in refusal(*words, text)
    with pytest.raises(alexnet_cupy.AlexNetError, match="names -1"):
        alexnet_cupy.train(tiny_set, run=run, model=TINY_FILE, cpu=True, keep_epochs=[-1])
    with pytest.raises(alexnet_cupy.AlexNetError, match=r"keep_epochs is True\. It should be a valid list"):
        alexnet_cupy.train(tiny_set, run=run, model=TINY_FILE, cpu=True, keep_epochs=True)
    with monkeypatch.context() as patch:
        room = 9 * (whole / "epochs/0.h5").stat().st_size
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=room))
        assert "Give fewer --keep-epochs" in refusal(*words, "all", "--epochs", 30)
        assert not run.exists()
        succeed(*words, 1, "--steps", 1)

    (run / "epochs").mkdir()
    (run / "epochs/1.h5").write_bytes(b"mine")
    assert "which alexnet-cupy did not write" in refusal(*words, 1)
    assert (run / "epochs/1.h5").read_bytes() == b"mine"
    shutil.copytree(whole / "epochs", tmp_path / "leftover/epochs")
    assert "0.h5 but no checkpoint" in refusal(*train_words(tiny_set, tmp_path / "leftover"))
