"""`alexnet-cupy check`"""

import platform
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import click

from alexnet_cupy.cli.options import DeviceCommand, device_options, model_option, precision_option
from alexnet_cupy.cli.terminal import say

if TYPE_CHECKING:
    from alexnet_cupy.backends.interface import Precision
    from alexnet_cupy.checks.finding import Finding

CLASSES = 1001  # ImageNet's, and one more to need padding
PARTS = ("devices", "kernels", "whole step", "two-device exchange", "DALI feed")


@click.command(cls=DeviceCommand)
@device_options
@model_option
@precision_option
def check(gpus: list[int], cpu: bool, batch_size: int | None, model: str, precision: "Precision | None") -> None:
    """Test this machine's GPUs against NumPy, before trusting them with a long run.

    Without --gpus it uses the first two, or one of them twice. The batch defaults to 4 images.

    \b
    Example:
      alexnet-cupy check --gpus 0 1
    """
    from alexnet_cupy.checks.installation import installed_versions

    versions = ", ".join(f"{name} {version}" for name, version in installed_versions().items())
    say(f"Python {platform.python_version()}, {versions}")
    tally: Counter[str] = Counter()
    for finding in _findings(gpus, cpu, batch_size or 4, model, precision):
        tally[finding.status] += 1
        status = finding.status.upper() if finding.status in ("failed", "warning") else finding.status
        say(f"{status:8} {finding.part:30} {finding.detail}")
    say(", ".join(f"{tally[status]} {status}" for status in ("passed", "failed", "skipped")) + ".")
    if tally["failed"]:
        raise SystemExit(1)


def _findings(
    gpus: list[int], cpu: bool, batch_size: int, model_name: str, precision: "Precision | None"
) -> Iterator["Finding"]:
    from alexnet_cupy.backends.choice import NoGpuError, choose_devices, count_gpus, describe
    from alexnet_cupy.checks.finding import Finding
    from alexnet_cupy.checks.installation import check_jpeg_engine, check_one_cupy
    from alexnet_cupy.models.reading import read_model

    model = read_model(model_name)
    yield from check_one_cupy()  # first, since CuPy may then fail in any way
    try:
        if cpu and not gpus:
            raise NoGpuError("--cpu was given")
        ids = gpus or [0, min(1, count_gpus() - 1)][: model.columns]
    except NoGpuError as error:
        yield Finding("skipped", PARTS[0], str(error))
        yield from (Finding("skipped", part, "needs a GPU") for part in PARTS[1:])
        return
    devices = choose_devices(ids, cpu, precision)

    from alexnet_cupy.backends.cuda.device import compute_capability, driver_version
    from alexnet_cupy.checks.kernels import check_kernels
    from alexnet_cupy.checks.step import check_steps
    from alexnet_cupy.pipelines.feeds.choice import has_dali
    from alexnet_cupy.pipelines.jobs.feed_check import check_dali_feed

    def guarded(part: str, run: Callable[[], Iterable["Finding"]]) -> Iterator["Finding"]:
        try:
            yield from run()
        except Exception as error:  # whatever the driver or a library raises is this part's result
            yield Finding("failed", part, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")

    trial = (model, CLASSES, ids, devices[0].precision, batch_size)
    yield Finding("passed", "devices", f"{describe(devices)}; the driver supports CUDA {driver_version()}")
    yield from guarded("kernels", lambda: check_kernels(*trial))
    yield from guarded("whole step", lambda: check_steps(*trial))
    yield from guarded("DALI feed", lambda: [check_dali_feed(model, devices[0])])
    if has_dali():
        yield from check_jpeg_engine(compute_capability(ids[0]))
