"""`make bench`: the step beside PyTorch's, then `alexnet-cupy bench`, on a GPU if there is one."""

import argparse
import sys

from alexnet_cupy.backends.devices import NoGpuError, count_gpus
from benchmarks.peer_forms import CPU_FORMS, FP32_CPU_FORMS, GPU_FORMS
from benchmarks.runner import COMMAND, Runner, show_ratio


def compare(runner: Runner, ours: float | None, on_gpu: bool, model: str) -> None:
    """`ours` is the product's rate on one device."""
    flags, forms = ["--model", model, *["--gpu"] * on_gpu], GPU_FORMS if on_gpu else CPU_FORMS
    peers = {form: runner.rate(f"PyTorch, {form}", "pytorch_peer", form, *flags) for form in forms}

    def show_against(title: str, rates: list[float | None]) -> None:
        show_ratio(title, ours, max(rates) if all(rates) else None)  # a form that did not finish might be the fastest

    if not on_gpu:
        show_against("against the fastest in fp32", [peers[form] for form in FP32_CPU_FORMS])
    show_against("against the fastest PyTorch form", list(peers.values()))


def has_gpu() -> bool:
    """Without opening it: a card in exclusive mode would then refuse the processes that do the measuring."""
    try:
        return count_gpus() > 0
    except NoGpuError as error:
        print(error, file=sys.stderr)
        return False


def main(model: str) -> bool:
    """Whether everything was measured."""
    runner, on_gpu = Runner(), has_gpu()
    print(f"{model}, batch 128, forward, backward and update, on {'GPU 0' if on_gpu else 'the CPU'}", flush=True)
    ours = runner.rate("alexnet-cupy", "step_rate", *[0] * on_gpu, "--model", model)
    compare(runner, ours, on_gpu, model)
    print()
    runner.run("bench", [*COMMAND, "bench", "--model", model], show=True)
    return not runner.failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="alexnet")
    sys.exit(not main(parser.parse_args().model))
