"""A container or a SLURM job may use less than its host has."""

import os
import subprocess
import sys
from threading import Barrier, local
from types import SimpleNamespace

import pytest

from alexnet_cupy import limits
from alexnet_cupy.backends.cpu import cores
from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.pipelines.dataset import workers


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """On a host with 64 cores."""
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def write(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n", encoding="utf-8")

    return write


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": "9000", "memory.stat": "anon 2000\nfile 6000"}),
        ("0::/job/step", {"job/memory.max": "7000", "job/memory.stat": "anon 0", "job/step/memory.max": "max"}),
        (
            "4:memory:/docker/a\n1:cpu:/",
            {"memory/memory.limit_in_bytes": "8000", "memory/memory.stat": "total_rss 1000"},
        ),
    ],
    ids=["docker", "slurm", "version 1"],
)
def test_a_limit_on_memory_counts(own, files, cgroups):
    cgroups(own, files)
    assert CpuDevice().free_bytes() == 7000


def version_1(quota):
    return {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/a:b", {"pod/cpu.max": "250000 100000"}, 3),
        ("5:cpuset:/docker/a\n4:cpu,cpuacct:/docker/a", version_1("400000"), 4),
        ("4:cpu,cpuacct:/", version_1("-1"), 64),
    ],
    ids=["docker", "half a core", "no limit", "a parent's", "version 1", "version 1 with no limit"],
)
def test_a_quota_of_cores_counts(own, files, expected, cgroups):
    cgroups(own, files)
    assert limits.count_cores() == expected


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("4,2", 4), ("99", 64), ("", 64), ("0", 64), ("all", 64)])
def test_omp_num_threads_counts(value, expected, cgroups, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert limits.count_cores() == expected


def test_there_are_no_more_workers_than_fit_in_memory(cgroups, monkeypatch):
    monkeypatch.setattr(workers, "CORES", 64)
    for limit, expected in ((2 * 10**9, 5), (10**8, 1)):
        cgroups("0::/", {"memory.max": str(limit), "memory.stat": "anon 0"})
        assert workers.default_workers() == expected


def test_the_command_passes_its_quota_on_to_blas():
    script = """
import alexnet_cupy.limits
alexnet_cupy.limits.CORES = 1
from alexnet_cupy.cli.main import main
main(["info", "mini"], standalone_mode=False)
import threadpoolctl
print(*{library["num_threads"] for library in threadpoolctl.threadpool_info()})"""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment).splitlines()[-1] == b"1"


def test_a_blas_with_a_limit_for_each_thread_is_limited_in_the_helpers_too(monkeypatch):
    class Mkl(local):
        num_threads, filepath = 8, "mkl"

        def __enter__(self): ...

        def __exit__(self, *error):
            self.num_threads = 8

        def limit(self, limits):
            self.num_threads = limits
            return self

    mkl, meeting, seen = Mkl(), Barrier(3, timeout=60), []
    monkeypatch.setattr(
        cores, "_libraries", lambda: SimpleNamespace(lib_controllers=[mkl], select=lambda filepath: mkl)
    )
    monkeypatch.setattr(cores, "CORES", 3)
    jobs = cores._jobs.__wrapped__()
    monkeypatch.setattr(cores, "_jobs", lambda: jobs)
    with cores.one_blas_thread():
        cores.in_parallel(lambda piece: (meeting.wait(), seen.append(mkl.num_threads)), [slice(1)] * 3)
    assert (seen, mkl.num_threads) == ([1, 1, 1], 8)
