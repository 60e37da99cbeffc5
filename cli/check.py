"""`alexnet-cupy check`"""

import platform
from collections import Counter
from typing import Any

import click

from alexnet_cupy.cli.options import DeviceCommand, device_options, model_option, precision_option
from alexnet_cupy.cli.terminal import say


@click.command(cls=DeviceCommand)
@device_options
@model_option
@precision_option
def check(model: str, batch_size: int | None, **devices: Any) -> None:
    """Test this machine's GPUs against NumPy, before trusting them with a long run.

    Without --gpus it uses the first two, or one of them twice. The batch defaults to 4 images.

    \b
    Example:
      alexnet-cupy check --gpus 0 1
    """
    from alexnet_cupy.checks.installation import installed_versions
    from alexnet_cupy.pipelines.jobs.check import check

    versions = ", ".join(f"{name} {version}" for name, version in installed_versions().items())
    say(f"Python {platform.python_version()}, {versions}")
    tally: Counter[str] = Counter()
    for finding in check(model, batch_size or 4, **devices):
        tally[finding.status] += 1
        status = finding.status.upper() if finding.status in ("failed", "warning") else finding.status
        say(f"{status:8} {finding.part:30} {finding.detail}")
    say(", ".join(f"{tally[status]} {status}" for status in ("passed", "failed", "skipped")) + ".")
    if tally["failed"]:
        raise SystemExit(1)
