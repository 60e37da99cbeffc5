"""Real MPI jobs. The set has 40 training and 16 validation images."""

import subprocess
import sys

import pytest

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.models.weights import initial_weights
from benchmarks.replica_traffic import count_traffic
from tests.commands import MPIEXEC, ROOT, finish, metrics, start, succeed, train_words
from tests.nets import TINY_FILE, TINY_MODERN_FILE, assert_close, changes


def assert_same_training(folder, expected, tolerance=1e-4):
    ours, theirs = (read_weights(run / "last.h5", with_momentum=True) for run in (folder, expected))
    before = initial_weights(ours.model, 8, 0)
    assert_close(changes(ours.weights, before), changes(theirs.weights, before), tolerance)
    assert_close(ours.momentum, theirs.momentum, tolerance)
    assert metrics(folder) == [pytest.approx(line, rel=tolerance) for line in metrics(expected)]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, ["--batch-size", 13]),  # shares of 7 and 6; the last batches, of 1 and 3, leave rank 1 nothing
        (3, ["--batch-size", 7, "--loader", "dali", "--warmup", 1]),  # 3, 3 and 1; then 3, 2 and 0
        (3, ["--batch-size", 40, "--freeze", "conv1"]),  # rank 2 never validates, and fc8's gradient is summed
        (2, ["--batch-size", 13, "--model", TINY_MODERN_FILE, "--balance"]),  # in groups of 4: shares of 8 and 5
    ],
)
def test_replicas_on_the_cpu_train_as_one_process_does(ranks, flags, tiny_set, tmp_path):
    succeed(*train_words(tiny_set, tmp_path / "one", "--epochs", 2, *flags))
    status, log = finish(start(train_words(tiny_set, tmp_path / "many", "--epochs", 2, *flags), ranks))
    assert (status, log.count(f"{ranks} replicas"), log.count("epoch 2/2")) == (0, 1, 1)
    assert_same_training(tmp_path / "many", tmp_path / "one")


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (TINY_FILE, ["--gpus", 0, 1, 2, 3]),
        (TINY_MODERN_FILE, ["--gpus", 0, 1, 2, 3]),
        (TINY_FILE, ["--gpus", 3, 1, 2, "--gpus-per-replica", 1, "--loader", "pillow"]),
    ],
    ids=["two pairs", "two pairs, normalised", "three cards"],
)
def test_more_gpus_than_a_pair_start_replicas_over_nccl(model, flags, tiny_set, tmp_path, machine):
    """The simulator ends with an error if it finds a race, or a call that NCCL forbids."""
    common = ["--model", model, "--epochs", 1, "--batch-size", 13, "--precision", "fp32"]
    succeed(*train_words(tiny_set, tmp_path / "one", *common))
    words = train_words(tiny_set, tmp_path / "many", *common, *flags)
    job = subprocess.run([sys.executable, "-m", "tests.gpusim", *words], cwd=ROOT, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    expected = "2 replicas, the first on GPU 0 and GPU 1" if len(flags) == 5 else "3 replicas, the first on GPU 3"
    assert read_weights(tmp_path / "many/last.h5").settings.devices == expected
    assert_same_training(tmp_path / "many", tmp_path / "one")


def test_two_ranks_of_two_devices_in_16_bits(machine):
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "tests.replicas.on_two_ranks"]
    job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (job.returncode, job.stdout.count("passed")) == (0, 2), job.stderr


@pytest.mark.parametrize(("ids", "precision"), [([0], "bf16"), ([0, 1], "bf16"), ([0], "fp32")])
def test_four_replicas_send_at_most_a_fifth_of_a_plain_all_reduce(ids, precision, machine):
    summed, gathered, share = count_traffic(machine, 4, ids, precision)
    assert share <= 0.2
    assert summed == pytest.approx(14.0e6, rel=0.01)
    assert gathered / (3 * 128 * (2 if precision == "bf16" else 4)) == 26_600 + 13_312 * (len(ids) - 1)


def test_ranks_prepare_photos_once_and_leave_no_copy(tiny_set, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    status, log = finish(start(train_words(tiny_set.parent / "photos", tmp_path / "run", "--epochs", 1), 2))
    assert (status, log.count("Prepared 40 train")) == (0, 1)
    assert [path.name for path in (tmp_path / "cache/alexnet-cupy/copies").iterdir() if path.is_dir()] == []
