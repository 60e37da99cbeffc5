"""`make bench`. On a GPU: the step beside PyTorch's, then `alexnet-cupy bench`.

On the CPU: three presets' steps beside PyTorch's and beside our own on one core, then inference beside ONNX Runtime.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from PIL import Image

from alexnet_cupy.backends.devices import NoGpuError, count_gpus
from alexnet_cupy.checkpoint.weights_file import write_weights
from alexnet_cupy.checks.speed import CLASSES
from alexnet_cupy.interchange.exporting import export_weights
from alexnet_cupy.limits import CORES
from alexnet_cupy.models.reading import read_model
from benchmarks.inference_rate import untrained
from benchmarks.peer_forms import BF16_CPU_FORMS, FP32_CPU_FORMS, GPU_FORMS
from benchmarks.runner import COMMAND, Runner, show_ratio

CPU_MODELS = ("mini-modern", "mini", "alexnet")
OURS, ONE_CORE = "alexnet-cupy", "alexnet-cupy on one core"
ASK_FOR_BF16 = "import torch; assert torch.ops.mkldnn._is_mkldnn_bf16_supported()"


def fastest(rates: Sequence[float | None]) -> float | None:
    return max(rates) if all(rates) else None  # a form that did not finish might be the fastest


def compare(runner: Runner, ours: float | None, model: str) -> None:
    """`ours` is the product's rate on one GPU."""
    peers = [runner.rate(f"PyTorch, {form}", "pytorch_peer", form, "--model", model, "--gpu") for form in GPU_FORMS]
    show_ratio("against the fastest PyTorch form", ours, fastest(peers))


def compare_steps(runner: Runner, name: str, has_bf16: bool, rounds: int) -> None:
    model = read_model(name)
    print(f"\n{name}, batch {model.training.batch_size}, forward, backward and update, on {CORES} core(s)", flush=True)
    flags = ["--model", name, "--batch-size", model.training.batch_size]
    has_lrn = any(layer.type == "lrn" for layer in model.layers)
    forms = [form for form in FP32_CPU_FORMS + BF16_CPU_FORMS * has_bf16 if has_lrn or "lrn" not in form]
    rivals = {OURS: ["step_rate", *flags]}
    if hasattr(os, "sched_setaffinity"):
        rivals[ONE_CORE] = ["step_rate", *flags, "--one-core"]
    rates = runner.alternate(rivals | {f"PyTorch, {form}": ["pytorch_peer", form, *flags] for form in forms}, rounds)

    for precision, kind in (("fp32", FP32_CPU_FORMS), ("bf16", BF16_CPU_FORMS)):
        if peers := [rates[f"PyTorch, {form}"] for form in forms if form in kind]:
            show_ratio(f"against the fastest PyTorch in {precision}", rates[OURS], fastest(peers))
    show_ratio("against one core", rates[OURS], rates.get(ONE_CORE))


def compare_inference(runner: Runner, name: str, folder: Path, rounds: int) -> None:
    file = untrained(read_model(name), list(map(str, range(CLASSES))))
    write_weights(weights := folder / "net.h5", file)
    export_weights(file, graph := folder / "net.onnx")
    for photos in (1, 64):
        print(f"\n{name}, inference on {photos} photo(s)", flush=True)
        rivals = {OURS: ["inference_rate", weights, photos], "ONNX Runtime": ["inference_rate", graph, photos]}
        show_ratio("against ONNX Runtime", *runner.alternate(rivals, rounds).values())

    Image.effect_noise((500, 375), 50).convert("RGB").save(photo := folder / "photo.jpg")
    if all(runner.run("predict", [*COMMAND, "predict", photo, "--weights", weights, "--cpu"]) for _ in range(rounds)):
        seconds = median(run.seconds for run in runner.runs[-rounds:])
        print(f"\n{'`predict` of one photo, from start to end':44}{seconds:12.2f} s")


def has_gpu() -> bool:
    """Without opening it: a card in exclusive mode would then refuse the processes that do the measuring."""
    try:
        return count_gpus() > 0
    except NoGpuError as error:
        print(error, file=sys.stderr)
        return False


def main(model: str | None, rounds: int = 3) -> bool:
    """Whether everything was measured."""
    runner, main_model = Runner(), model or "alexnet"
    if has_gpu():
        print(f"{main_model}, batch 128, forward, backward and update, on GPU 0", flush=True)
        compare(runner, runner.rate(OURS, "step_rate", 0, "--model", main_model), main_model)
        print()
        runner.run("bench", [*COMMAND, "bench", "--model", main_model], show=True)
        return not runner.failures

    if not (has_bf16 := not subprocess.run([sys.executable, "-c", ASK_FOR_BF16], capture_output=True).returncode):
        print("This processor has no bf16 instructions, so PyTorch is timed in fp32 only.")
    for name in [model] if model else CPU_MODELS:
        compare_steps(runner, name, has_bf16, rounds)
    with TemporaryDirectory() as folder:
        compare_inference(runner, main_model, Path(folder), rounds)
    return not runner.failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="only this one")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    sys.exit(not main(flags.model, flags.rounds))
