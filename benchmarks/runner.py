"""Runs each measurement in a process of its own, so that none inherits another's memory, threads or faults."""

import json
import os
import signal
import subprocess
import sys
import time
from math import inf

COMMAND = [sys.executable, "-m", "alexnet_cupy.cli"]


class Runner:
    def __init__(self, total_seconds: float = inf) -> None:
        self.deadline, self.failures = time.monotonic() + total_seconds, []

    def run(self, title: str, command: list, seconds: float = 3600) -> str | None:
        """Standard output; None, with a line that says why, if it failed or ran out of time."""
        seconds = min(seconds, self.deadline - time.monotonic())
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, process_group=0) as process:
            try:
                output = process.communicate(timeout=max(seconds, 0))[0]
            except BaseException as error:
                os.killpg(process.pid, signal.SIGKILL)  # with its compilers and workers
                if not isinstance(error, subprocess.TimeoutExpired):
                    raise
                return self._failed(title, "out of time")
        return self._failed(title, f"exit status {process.returncode}\n{output}") if process.returncode else output

    def rate(self, title: str, module: str, *words: object, seconds: float = 3600) -> float | None:
        if (output := self.run(title, [sys.executable, "-m", f"benchmarks.{module}", *words], seconds)) is None:
            return None
        rate = json.loads(output.splitlines()[-1])
        print(f"{title:44}{rate:12,.1f} images/s", flush=True)
        return rate

    def _failed(self, title: str, reason: str) -> None:
        self.failures.append(title)
        print(f"{title}: not measured, {reason}", flush=True)


def show_ratio(title: str, rate: float | None, baseline: float | None) -> None:
    print(f"{title:44}" + (f"{rate / baseline:12.2f}x" if rate and baseline else "not measured"), flush=True)
