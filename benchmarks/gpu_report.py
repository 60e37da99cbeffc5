"""`make gpu-report`: all that needs a real card, in under eight minutes. A part that overruns is cut short."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from alexnet_cupy.backends.choice import NoGpuError, count_gpus
from alexnet_cupy.models.reading import read_model
from benchmarks.runner import COMMAND, Runner, show_ratio
from benchmarks.versus_pytorch import compare

TOTAL_SECONDS = 465


def train(runner: Runner, title: str, data: Path, *flags: object) -> float | None:
    run = Path(tempfile.mkdtemp(dir=data.parent))
    if runner.run(title, [*COMMAND, "train", "--data", data, "--run", run, "--gpus", 0, *flags], 70) is None:
        return None
    epochs = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    rate, error = median(epoch["images_per_second"] for epoch in epochs[1:]), epochs[-1]["val_top1_error"]
    print(f"{title:44}{rate:12,.1f} images/s; validation error {error:.1%} after {len(epochs)} epochs", flush=True)
    return rate


def report(runner: Runner, cards: int, model: str, photos: Path | None, data: Path) -> None:
    print(runner.run("check", [*COMMAND, "check", "--model", model], 120) or "", flush=True)
    step = compare(runner, on_gpu=True, model=model, seconds=120)
    for second in range(min(cards, 2)):
        rate = runner.rate(f"--gpus 0 {second}", "step_rate", 0, second, "--model", model, seconds=40)
        show_ratio("against --gpus 0", rate, step)

    source = ["--imagenet", photos] if photos else ["--download", "imagenette"]
    size = read_model(model).input.size
    if runner.run("prepare", [*COMMAND, "prepare", *source, "--out", data, "--size", size, "--raw"], 60):
        rate = train(runner, "train, pixels cached", data, "--model", model, "--epochs", 12)
        show_ratio("against the step alone", rate, step)
        streaming = ("--model", model, "--no-cache", "--epochs", 3)
        train(runner, "train, raw pixels streamed", data, *streaming)
        train(runner, "train, JPEGs streamed through DALI", data, *streaming, "--loader", "dali")
        bench = [*COMMAND, "bench", "--model", model, "--data", data, "--loader", "dali"]
        print(runner.run("bench", bench, 90) or "", flush=True)

    if sanitizer := shutil.which("compute-sanitizer"):
        for tool in ("memcheck", "racecheck"):
            command = [sanitizer, "--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no"]
            if output := runner.run(tool, [*command, *COMMAND, "check", "--model", "mini"], 60):
                print(f"compute-sanitizer {tool}: {output.splitlines()[-1]}", flush=True)
    else:
        print("compute-sanitizer: not run, since it is not on the PATH")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a few thousand photos in class folders (default: Imagenette)")
    parser.add_argument("--model", default="alexnet")
    flags, runner = parser.parse_args(), Runner(TOTAL_SECONDS)
    try:
        cards = count_gpus()
    except NoGpuError as error:
        sys.exit(str(error))
    with tempfile.TemporaryDirectory() as scratch:
        report(runner, cards, flags.model, flags.photos, Path(scratch, "prepared"))
    sys.exit(f"Failed or out of time: {', '.join(runner.failures)}" if runner.failures else 0)
