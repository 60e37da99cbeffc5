"""`make gpu-report`: all that needs a real card, the most telling first. It needs no network and no install.

What cannot run here is skipped with the reason. A part that overruns is cut short, and keeps what it has written.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import median

from alexnet_cupy.backends.devices import count_gpus
from alexnet_cupy.checks.findings import installed_versions
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.pipelines.feeds.loaders import has_dali
from benchmarks.estimate.kept import kept_launches
from benchmarks.runner import COMMAND, Runner, show_ratio
from benchmarks.versus_pytorch import compare

PARTS = {"check": 130, "step": 50, "pytorch": 120, "launches": 20, "bench": 90, "train": 120, "sanitizer": 60}
"""Each one's seconds. It also gets those that the parts before it have left."""
DRAWN_PER_CLASS = 256
DRAW = """
import sys, pathlib
from alexnet_cupy.pipelines.dataset.examples import draw_photos
draw_photos(pathlib.Path(sys.argv[1]), *map(int, sys.argv[2:]))
"""
ASK_PYTORCH = "import torch; assert torch.cuda.is_available(), 'it finds no GPU'"


@dataclass
class Report:
    """Each of `PARTS` is a method."""

    model: str
    cards: int
    photos: Path | None
    scratch: Path
    runner: Runner = field(default_factory=Runner)
    launch_rows: list[dict] = field(default_factory=list)

    def check(self) -> None:
        self.runner.run("check", [*COMMAND, "check", "--model", self.model], show=True)

    def step(self) -> None:
        one = self._step_rate
        for second in range(min(self.cards, 2)):
            rate = self.runner.rate(f"--gpus 0 {second}", "step_rate", 0, second, "--model", self.model)
            show_ratio("against --gpus 0", rate, one)

    def pytorch(self) -> None:
        answer = subprocess.run([sys.executable, "-c", ASK_PYTORCH], capture_output=True, text=True)
        if answer.returncode:
            self.runner.skip("PyTorch", "".join(answer.stderr.splitlines()[-1:]))
        else:
            compare(self.runner, self._step_rate, self.model)

    def launches(self) -> None:
        if not (times := self.runner.measure("launches", "launch_times", "--model", self.model)):
            return
        self.launch_rows = beside_the_model(times, self.model)
        print(f"{'us, with one event':28}{'measured':>10}{'modelled for an H100':>22}")
        for row in self.launch_rows:
            print(f"{row['name']:28}{row['measured_microseconds']:10.1f}{row['modelled_microseconds'] or '':>22}")

    def bench(self) -> None:
        data = ["--data", self._prepared] if self._prepared else []  # without, it draws pictures of its own
        loader, gpus = ["--loader", "dali"] if has_dali() else [], sorted(set(self._pair))
        self.runner.run("bench", [*COMMAND, "bench", "--model", self.model, "--gpus", *gpus, *data, *loader], show=True)

    def train(self) -> None:
        if not self._prepared:
            self.runner.skip("train", "there is no prepared set")
            return
        show_ratio("against the step alone", self._train("train, pixels cached", "--epochs", 12), self._step_rate)
        self._train("train, raw pixels streamed", "--no-cache", "--epochs", 3)
        # As with ImageNet on two H100s, each device holds 29% of the images.
        raw_bytes = sum(path.stat().st_size for path in self._prepared.glob("*.raw.h5"))
        cache_gb = 0.29 * raw_bytes / 1e9 * (1 if self.cards > 1 else 2)
        partly = ("--cache-gb", cache_gb, "--epochs", 4)
        self._train("train on two devices, part cached, raw pixels", *partly, gpus=self._pair)
        for title, flags, gpus in (
            ("train, JPEGs streamed through DALI", ("--no-cache", "--epochs", 3), [0]),
            ("train on two devices, part cached, DALI", partly, self._pair),
        ):
            if has_dali():
                self._train(title, *flags, "--loader", "dali", gpus=gpus)
            else:
                self.runner.skip(title, "DALI is not installed")

    def sanitizer(self) -> None:
        if not (program := shutil.which("compute-sanitizer")):
            self.runner.skip("compute-sanitizer", "it is not on the PATH")
            return
        for tool in ("memcheck", "racecheck"):
            command = [program, "--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no"]
            if output := self.runner.run(tool, [*command, *COMMAND, "check", "--model", "mini"]):
                print(f"compute-sanitizer {tool}: {output.splitlines()[-1]}", flush=True)

    @property
    def _pair(self) -> list[int]:
        return [0, min(self.cards - 1, 1)][: read_model(self.model).columns]

    @cached_property
    def _step_rate(self) -> float | None:
        return self.runner.rate("--gpus 0", "step_rate", 0, "--model", self.model)

    @cached_property
    def _prepared(self) -> Path | None:
        size, data = read_model(self.model).input.size, self.scratch / "prepared"
        if not (photos := self.photos):
            print("With no --photos, the feeds get drawn pictures.", flush=True)
            counts = DRAWN_PER_CLASS, max(DRAWN_PER_CLASS // 8, 1)
            self.runner.run("draw", [sys.executable, "-c", DRAW, photos := self.scratch / "drawn", size, *counts])
        prepare = [*COMMAND, "prepare", "--imagenet", photos, "--out", data, "--size", size, "--raw"]
        return data if self.runner.run("prepare", prepare) else None

    def _train(self, title: str, *flags: object, gpus: Sequence[int] = (0,)) -> float | None:
        """From the epochs that it finishes. The first is left out, since it includes the warm-up."""
        run = Path(tempfile.mkdtemp(dir=self.scratch))
        where = ["--data", self._prepared, "--run", run, "--gpus", *gpus]
        self.runner.run(title, [*COMMAND, "train", "--model", self.model, *where, *flags])
        metrics = run / "metrics.jsonl"
        epochs = [json.loads(line) for line in metrics.read_text("utf-8").splitlines()] if metrics.exists() else []
        if len(epochs) < 2:
            return None
        rate, error = median(epoch["images_per_second"] for epoch in epochs[1:]), epochs[-1]["val_top1_error"]
        self.runner.note_rate(title, rate, f"; validation error {error:.1%} after {len(epochs)} epochs")
        return rate

    def as_json(self) -> str:
        contents = {
            "model": self.model,
            "cards": self.cards,
            "versions": installed_versions(),
            "pictures": "photos" if self.photos else "drawn",
            "images_per_second": self.runner.rates,
            "launches": self.launch_rows,
            "runs": [asdict(run) for run in self.runner.runs],
        }
        return json.dumps(contents, indent=2)


def beside_the_model(times: list[tuple[str, float]], model: str) -> list[dict]:
    """Only `alexnet` in bf16 is modelled. Any other step has other launches, and gets None."""
    kept = [("nothing", None), *kept_launches()]
    is_modelled = model == "alexnet" and [name for name, _ in times] == [name for name, _ in kept]
    return [
        {"name": name, "measured_microseconds": time, "modelled_microseconds": kept[n][1] if is_modelled else None}
        for n, (name, time) in enumerate(times)
    ]


def main(words: list[str]) -> str | None:
    """What went wrong, if anything."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"in your order (default: {' '.join(PARTS)})")
    parser.add_argument("--photos", type=Path, help="a few thousand, as `prepare` reads them (default: drawn pictures)")
    parser.add_argument("--model", default="alexnet")
    parser.add_argument("--seconds", type=float, default=sum(PARTS.values()), help="for all (default: %(default)s)")
    parser.add_argument("--out", type=Path, default="gpu-report.json", help="default: %(default)s")
    flags = parser.parse_args(words)
    if unknown := [part for part in flags.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    if flags.photos and not flags.photos.exists():
        parser.error(f"{flags.photos} does not exist")
    try:
        read_model(flags.model)
        cards = count_gpus()
    except AlexNetError as error:
        return str(error)

    parts, deadline = flags.parts or list(PARTS), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        report = Report(flags.model, cards, flags.photos, Path(scratch))
        flags.out.write_text(report.as_json(), "utf-8")  # so that a bad path shows at once
        for part in parts:
            deadline += flags.seconds * PARTS[part] / sum(map(PARTS.get, parts))
            report.runner.deadline = deadline
            try:
                getattr(report, part)()
            finally:
                flags.out.write_text(report.as_json(), "utf-8")
    print(f"Wrote {flags.out}.")
    return f"Failed or out of time: {', '.join(report.runner.failures)}" if report.runner.failures else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
