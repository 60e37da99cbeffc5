import re
import signal
import subprocess
import sys

import pytest

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from tests.commands import MPIEXEC, ROOT, assert_same_run, finish, refusal, start, succeed, train_words
from tests.replicas.test_training import assert_same_training


def test_a_signal_to_one_rank_stops_all_and_fewer_ranks_continue(tiny_set, tmp_path):
    words = train_words(tiny_set, tmp_path / "cut", "--epochs", 2)
    status, log = finish(start(words, 3, rank=2, signal_at=("SIGUSR1", "step", 3)))
    assert (status, log.count("Stopped by SIGUSR1")) == (128 + signal.SIGUSR1, 1)
    assert read_weights(tmp_path / "cut/last.h5").step == 3
    status, log = finish(start([*words, "--steps", "7"], 2))
    assert (status, "from 3 replicas, the first on CPU to 2 replicas" in log) == (0, True)
    succeed(*words)
    succeed(*train_words(tiny_set, tmp_path / "whole", "--epochs", 2))
    assert_same_training(tmp_path / "cut", tmp_path / "whole")


def test_a_killed_rank_ends_the_job_and_it_resumes_bit_for_bit(tiny_set, tmp_path):
    cut, whole = (train_words(tiny_set, tmp_path / name, "--epochs", 3) for name in ("cut", "whole"))
    job = start(cut, 2, rank=1, kill_at=("step", 13))
    assert "Killed (signal 9)" in job.communicate(timeout=300)[0]
    assert job.returncode
    status, log = finish(start(cut, 2))
    assert (status, "Continuing" in log, finish(start(whole, 2))[0]) == (0, True, 0)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"rank": 1, "read_fails_after": 30}, "Input/output error"),
        ({"rank": 1, "hold_at": ("step", 2), "seconds": {"SECONDS_OF_SILENCE": 5}}, "has died or frozen"),
    ],
    ids=["its disk fails", "it freezes"],
)
def test_one_ranks_trouble_ends_the_job_with_a_message(faults, message, tiny_set, tmp_path):
    faults = {"seconds": {"SECONDS_TO_FAIL_TOO": 0.5}} | faults
    status, log = finish(start(train_words(tiny_set, tmp_path), 2, **faults))
    assert status
    assert any(line.startswith("Error: Rank") and message in line for line in log.splitlines()), log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "mini"], "The net takes 64-pixel images"),
        (["--lr", 1e6], "Training diverged"),
        (["--gpus", 0], "some machine has 0 for each"),
        (["--gpus", 1, 1], "would be used twice"),
        (["--gpus", 0, 0, 1, 1], "would be used twice"),
    ],
)
def test_an_error_of_all_ranks_is_told_once(flags, cause, tiny_set, tmp_path, machine):
    status, log = finish(start(train_words(tiny_set, tmp_path, *flags), 2))
    assert (status, log.count(cause), log.count("Error")) == (1, 1, 1), log


def test_ranks_with_different_data_are_refused(tiny_set, tmp_path):
    first, second = (
        ["-n", "1", sys.executable, "-m", "alexnet_cupy.cli", *train_words(data, tmp_path / "run")]
        for data in (tiny_set, synthetic_set(tmp_path, 28, 1, 1))
    )
    job = subprocess.run([MPIEXEC, *first, ":", *second], capture_output=True, text=True, timeout=300)
    assert "differ in their prepared set" in job.stderr


def test_a_failure_of_nccls_network_ends_the_job_with_its_cause(machine):
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", "tests.replicas.on_two_ranks", "network fails"]
    job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert job.returncode
    assert re.search("Rank 1 on .* failed: NCCL failed", job.stderr), job.stderr


def test_slurms_pmix_does_not_disturb_mpiexec_and_is_no_launcher_for_the_wheel(tiny_set, tmp_path, monkeypatch):
    monkeypatch.setenv("PMIX_NAMESPACE", "slurm.pmix.1.0")
    monkeypatch.setenv("PMIX_RANK", "0")
    train = [sys.executable, "-m", "alexnet_cupy.cli", *train_words(tiny_set, tmp_path, "--steps", 1)]
    subprocess.run([MPIEXEC, "-n", "2", *train], check=True, timeout=300)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    job = subprocess.run(train, capture_output=True, text=True, timeout=300)
    assert (job.returncode, "srun --mpi=pmi2" in job.stderr) == (1, True), job.stderr


def test_without_mpi_the_extra_is_named(tiny_set, tmp_path, machine, monkeypatch):
    machine.hardware.gpus = 4
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert 'pip install -e ".[mpi]"' in refusal(*train_words(tiny_set, tmp_path, "--gpus", 0, 1, 2, 3))
