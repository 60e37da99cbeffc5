import shutil

import pytest

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from tests.commands import metrics, refusal, succeed, train_words
from tests.nets import TINY_FILE, assert_close, changes


@pytest.fixture(scope="module")
def begun(tiny_set, tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    succeed(*train_words(tiny_set, folder, "--steps", 7))
    return folder


@pytest.fixture
def folder(begun, tmp_path):
    return shutil.copytree(begun, tmp_path / "run")


def rates(folder):
    return [line["lr"] for line in metrics(folder)]


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        (["--batch-size", 4], "--batch-size was 8 and is now 4"),
        (["--seed", 1], "--seed was 0 and is now 1"),
        (["--schedule", "cosine"], "--schedule was steps and is now cosine"),
        (["--without", "lrn"], "--without was not given and is now lrn"),
        (["--activation", "tanh"], "--activation was not given and is now tanh"),
        (["--epochs", 3], "--epochs was 4 and is now 3"),
    ],
)
def test_other_settings_are_refused(flags, difference, tiny_set, folder):
    before = (folder / "last.h5").read_bytes()
    assert difference in refusal(*train_words(tiny_set, folder, *flags))
    assert (folder / "last.h5").read_bytes() == before


def test_an_edited_model_is_refused_and_a_renamed_one_is_not(tiny_set, folder, tmp_path):
    edited = tmp_path / "tiny.toml"
    edited.write_text(TINY_FILE.read_text(encoding="utf-8").replace("alpha = 0.1", "alpha = 0.2"), encoding="utf-8")
    assert "layers.2.alpha was 0.1 and is now 0.2" in refusal(*train_words(tiny_set, folder, "--model", edited))
    renamed = shutil.copy(TINY_FILE, tmp_path / "other.toml")
    succeed(*train_words(tiny_set, folder, "--model", renamed, "--steps", 8))


def test_other_data_is_refused_and_moved_data_is_not(tiny_set, folder, tmp_path):
    assert "--data is not the prepared set" in refusal(*train_words(synthetic_set(tmp_path, 28, 5, 3), folder))
    succeed(*train_words(shutil.copytree(tiny_set, tmp_path / "moved"), folder, "--steps", 8))


def test_other_devices_and_loader_carry_on_the_same_training(tiny_set, folder, begun, gpus, tmp_path):
    succeed(*train_words(tiny_set, same := shutil.copytree(begun, tmp_path / "same"), "--steps", 9))
    log = succeed(
        *train_words(tiny_set, folder, "--steps", 9, "--gpus", *gpus, "--precision", "fp32", "--loader", "pillow")
    ).stderr
    assert "Changed at step 7: devices, from CPU to GPU 0 and GPU" in log
    start, *ends = (read_weights(run / "last.h5").weights for run in (begun, folder, same))
    assert_close(*(changes(end, start) for end in ends), 1e-4)

    log = succeed(
        *train_words(tiny_set, folder, "--gpus", gpus[0], "--precision", "fp16", "--loader", "dali", "--no-cache")
    ).stderr
    assert "precision, from fp32 to fp16" in log
    assert "loader, from pillow to dali" in log


def test_a_new_rate_holds_from_now_and_is_still_divided_later(tiny_set, folder):
    assert "lr, from 0.01 to 0.003" in succeed(*train_words(tiny_set, folder, "--lr", 0.003, "--steps", 12)).stderr
    assert "Changed" not in succeed(*train_words(tiny_set, folder, "--lr", 0.003, "--steps", 16)).stderr
    succeed(*train_words(tiny_set, folder))
    assert rates(folder) == pytest.approx([0.01, 0.003, 0.0003, 0.00003])


def test_more_epochs_never_raise_the_rate(tiny_set, folder):
    succeed(*train_words(tiny_set, folder))
    assert "epochs, from 4 to 6" in succeed(*train_words(tiny_set, folder, "--epochs", 6)).stderr
    assert rates(folder) == pytest.approx([0.01, 0.01, 0.001, 0.0001, 0.0001, 0.0001])


def test_a_lone_best_file_is_not_overwritten(tiny_set, folder):
    for name in ("last.h5", "previous.h5"):
        (folder / name).unlink()
    assert "holds best.h5 but no checkpoint" in refusal(*train_words(tiny_set, folder))
    shutil.copy(folder / "best.h5", folder / "last.h5")
    assert "has no momentum" in refusal(*train_words(tiny_set, folder))
