"""Runs each measurement in a process of its own, so that none inherits another's memory, threads or faults."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from statistics import median
from timeit import timeit

COMMAND = [sys.executable, "-m", "alexnet_cupy.cli"]
LONGEST_RUN_SECONDS = 3600


@dataclass
class Run:
    title: str
    status: str
    """Done, failed, out of time or skipped."""
    output: str
    """As far as it got; or why it was skipped."""
    seconds: float = 0


class Runner:
    def __init__(self) -> None:
        self.deadline = inf
        self.runs: list[Run] = []
        self.rates: dict[str, float] = {}

    @property
    def failures(self) -> list[str]:
        return [run.title for run in self.runs if run.status in ("failed", "out of time")]

    def run(self, title: str, command: list, show: bool = False) -> str | None:
        """Its standard output, or None if it did not finish. Then what it had written is shown in any case."""
        start, environment = time.monotonic(), os.environ | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment, process_group=0
        ) as process:
            try:
                output = process.communicate(timeout=max(min(self.deadline - start, LONGEST_RUN_SECONDS), 0))[0]
                status = "failed" if process.returncode else "done"
            except BaseException as error:
                os.killpg(process.pid, signal.SIGKILL)  # with its compilers and workers
                if not isinstance(error, subprocess.TimeoutExpired):
                    raise
                output, status = process.communicate()[0], "out of time"
        self.runs.append(Run(title, status, output, time.monotonic() - start))
        if status != "done":
            cause = f", with exit status {process.returncode}" if status == "failed" else ""
            print(f"{output}{title}: {status}{cause}", flush=True)
            return None
        if show:
            print(output, flush=True)
        return output

    def skip(self, title: str, reason: str) -> None:
        self.runs.append(Run(title, "skipped", reason))
        print(f"{title}: skipped, since {reason}", flush=True)

    def measure(self, title: str, module: str, *words: object):
        """The JSON on the last line that a module of `benchmarks` prints."""
        output = self.run(title, [sys.executable, "-m", f"benchmarks.{module}", *words])
        return output and json.loads(output.splitlines()[-1])

    def rate(self, title: str, module: str, *words: object) -> float | None:
        if rate := self.measure(title, module, *words):
            self.note_rate(title, rate)
        return rate

    def alternate(self, rivals: dict[str, list], rounds: int) -> dict[str, float | None]:
        """Each one's median rate. They take turns, so that a busy spell of the machine does not fall on one alone."""
        turns = [[self.measure(title, *words) for title, words in rivals.items()] for _ in range(rounds)]
        medians = dict.fromkeys(rivals)
        for title, rates in zip(rivals, zip(*turns, strict=True), strict=True):
            if all(rates):
                medians[title] = median(rates)
                self.note_rate(title, median(rates), f" ({min(rates):,.1f} to {max(rates):,.1f})")
        return medians

    def note_rate(self, title: str, rate: float, remark: str = "") -> None:
        self.rates[title] = rate
        print(f"{title:44}{rate:12,.1f} images/s{remark}", flush=True)


def show_ratio(title: str, rate: float | None, baseline: float | None) -> None:
    print(f"{title:44}" + (f"{rate / baseline:12.2f}x" if rate and baseline else "not measured"), flush=True)


def cpu_seconds(work: Callable[[], object]) -> float:
    """The median time of a call, over at least three calls and three seconds, after one to warm up."""
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 3:
        times.append(timeit(work, number=1))
    return median(times)
