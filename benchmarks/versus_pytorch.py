"""`make bench`: the step beside PyTorch's, then `alexnet-cupy bench`, on a GPU if there is one."""

import argparse
import sys

from alexnet_cupy.backends.choice import choose_devices, describe
from benchmarks.pytorch_peer import CPU_FORMS, GPU_FORMS
from benchmarks.runner import COMMAND, Runner, show_ratio


def compare(runner: Runner, on_gpu: bool, model: str, seconds: float = 3600) -> float | None:
    """Returns the product's rate on one device."""
    ours = runner.rate("alexnet-cupy", "step_rate", *([0] if on_gpu else []), "--model", model, seconds=seconds)
    peers = [
        runner.rate(f"PyTorch, {form}", "pytorch_peer", form, "--model", model, *["--gpu"] * on_gpu, seconds=seconds)
        for form in (GPU_FORMS if on_gpu else CPU_FORMS)
    ]
    # A form that did not finish might have been the fastest.
    show_ratio("against the fastest PyTorch form", ours, max(peers) if all(peers) else None)
    return ours


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="alexnet")
    model, runner, devices = parser.parse_args().model, Runner(), choose_devices()
    print(f"{model}, batch 128, forward, backward and update, on {describe(devices)}", flush=True)
    compare(runner, devices[0].gpu_id is not None, model)
    print(f"\n{runner.run('bench', [*COMMAND, 'bench', '--model', model]) or ''}")
    sys.exit(bool(runner.failures))
