"""A rehearsal of the report on simulated GPUs. Their times mean nothing, so only its course is tested."""

import json
import sys
import time

import pytest

from benchmarks import gpu_report, launch_times
from benchmarks.counts import ready_step
from benchmarks.estimate.kept import kept_launches
from benchmarks.runner import Runner
from tests.commands import ROOT
from tests.nets import TINY_FILE

# Every process of the report starts with this: a machine with no DALI, no network and nothing installed.
BARE_MACHINE = """
import atexit, os, socket, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
sys.modules["nvidia.dali"] = socket.getaddrinfo = None
if sys.argv[0] == "-m":
    sys.path.insert(0, os.getcwd())
    from tests import gpusim
    machine = gpusim.install(with_dali=False)
    atexit.register(lambda: machine.faults and (print(machine.faults), os._exit(1)))
    from alexnet_cupy.checks import speed
    from alexnet_cupy.pipelines.jobs import forecast
    speed.CEILING_SIDE, speed.SECONDS_PER_ROUND, forecast.FEED_SECONDS = 64, 0, 0.01
"""


@pytest.fixture
def report(machine, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(BARE_MACHINE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(gpu_report, "DRAWN_PER_CLASS", 2)
    monkeypatch.setattr(gpu_report, "has_dali", lambda: False)
    monkeypatch.setattr(gpu_report.shutil, "which", lambda _: None)

    def run(*words):
        complaint = gpu_report.main([*map(str, words), "--model", str(TINY_FILE), "--out", str(tmp_path / "out.json")])
        contents = json.loads((tmp_path / "out.json").read_text())
        return complaint, contents, {run["title"]: run for run in contents["runs"]}

    return run


def test_the_whole_report_on_a_bare_machine(report, capsys):
    complaint, contents, runs = report("--seconds", 3600)
    assert (complaint, next(iter(runs)), contents["pictures"]) == (None, "check", "drawn")
    assert {title: run["output"] for title, run in runs.items() if run["status"] != "done"} == {
        "PyTorch": "AssertionError: it finds no GPU",
        "train, JPEGs streamed through DALI": "DALI is not installed",
        "train on two devices, part cached, DALI": "DALI is not installed",
        "compute-sanitizer": "it is not on the PATH",
    }
    assert "0 failed, 1 skipped" in runs["check"]["output"]
    assert "feed alone (raw)" in runs["bench"]["output"]
    rates = ["--gpus 0", "--gpus 0 0", "--gpus 0 1", "train, pixels cached", "train, raw pixels streamed"]
    assert list(contents["images_per_second"]) == [*rates, "train on two devices, part cached, raw pixels"]
    assert "cached, would take" in runs["bench"]["output"]
    assert {"gemm", "softmax_loss", "update"} < {launch["name"] for launch in contents["launches"]}
    assert not any(launch["modelled_microseconds"] for launch in contents["launches"])  # which are alexnet's alone
    assert "after 12 epochs" in capsys.readouterr().out


def test_parts_are_chosen_by_name_and_one_that_overruns_does_not_stop_the_rest(report):
    complaint, _, runs = report("launches", "sanitizer", "--seconds", 0)
    assert {title: run["status"] for title, run in runs.items()} == {
        "launches": "out of time",
        "compute-sanitizer": "skipped",
    }
    assert complaint == "Failed or out of time: launches"
    with pytest.raises(SystemExit):
        report("no-such-part")


def test_a_run_that_is_cut_short_keeps_its_output(capsys):
    runner = Runner()
    runner.deadline = time.monotonic() + 3
    assert runner.run("slow", [sys.executable, "-S", "-c", "import time; print('so far'); time.sleep(600)"]) is None
    assert (runner.runs[0].output, capsys.readouterr().out) == ("so far\n", "so far\nslow: out of time\n")


def test_each_launch_of_alexnet_stands_beside_its_modelled_time(machine, monkeypatch):
    monkeypatch.setattr(launch_times, "ROUNDS", 1)
    times = launch_times.time_launches(ready_step(machine, [0]).network)
    nothing, *rows = gpu_report.beside_the_model(times, "alexnet")
    assert [(row["name"], row["modelled_microseconds"]) for row in rows] == kept_launches()
    assert [row["measured_microseconds"] for row in (nothing, *rows)] == [time for _, time in times]
