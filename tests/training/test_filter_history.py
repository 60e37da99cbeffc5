import shutil

import h5py
import numpy as np
import pytest

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.models.weights import initial_weights
from alexnet_cupy.training import filter_history
from alexnet_cupy.training.filter_history import FILE_NAME, read_filter_history, with_epoch
from tests.commands import succeed, train_words
from tests.nets import TINY


def history(run):
    return read_filter_history(run, read_weights(run / "last.h5"))


def assert_same(found, expected):
    assert list(found) == list(expected)
    np.testing.assert_array_equal(list(found.values()), list(expected.values()))


def test_every_epoch_is_kept_though_few_are_saved(tiny_set, tiny_run, tmp_path):
    succeed(*train_words(tiny_set, tmp_path, "--epochs", 10, "--steps", 20))
    weights = {0: initial_weights(TINY, 8, 0), 4: read_weights(tmp_path / "last.h5").weights}
    weights[10] = read_weights(tiny_run / "last.h5").weights
    with h5py.File(tiny_run / FILE_NAME) as file:
        assert file["epochs"][()].tolist() == list(range(11))
        for epoch, own in weights.items():
            np.testing.assert_array_equal(file["filters"][epoch], own["conv1"]["weight"])


def test_two_gpus_keep_both_columns(tiny_set, tmp_path, gpus):
    succeed(*train_words(tiny_set, tmp_path, "--epochs", 1, "--gpus", *gpus))
    np.testing.assert_array_equal(history(tmp_path)[1], read_weights(tmp_path / "last.h5").weights["conv1"]["weight"])


@pytest.mark.parametrize("file", ["as left", "ahead", "missing", "damaged"])
def test_a_run_continues_whatever_became_of_it(file, tiny_set, tiny_run, tmp_path):
    succeed(*train_words(tiny_set, tmp_path, "--epochs", 10, "--steps", 17))
    if file == "ahead":
        shutil.copy(tiny_run / FILE_NAME, tmp_path)
        assert list(history(tmp_path)) == [0, 1, 2, 3]
    elif file == "missing":
        (tmp_path / FILE_NAME).unlink()
    elif file == "damaged":
        (tmp_path / FILE_NAME).write_bytes((tmp_path / FILE_NAME).read_bytes()[:-99])
    assert ("is damaged" in succeed(*train_words(tiny_set, tmp_path)).stderr) == (file == "damaged")
    first = 0 if file in ("as left", "ahead") else 4
    assert_same(history(tmp_path), {epoch: own for epoch, own in history(tiny_run).items() if epoch >= first})


def test_a_long_run_is_thinned_evenly_and_keeps_its_ends(monkeypatch):
    filters = np.zeros(25, np.float32)
    monkeypatch.setattr(filter_history, "MAX_BYTES", 10 * filters.nbytes)
    kept = {0: filters}
    for epoch in range(1, 102):
        kept = with_epoch(kept, epoch, filters)
        assert len(kept) <= 10
    assert list(kept) == [0, 16, 32, 48, 64, 80, 96, 101]
