"""The commands that test the machine: `check` and `bench`."""

import json
import platform
from collections import Counter
from pathlib import Path
from typing import Any

import click

from alexnet_cupy.cli.options import PATH, Command, config_option, device_options, feed_options, model_option
from alexnet_cupy.cli.terminal import say, say_table
from alexnet_cupy.config import GpuPrecision, LoaderOptions

_LIMITS = {
    "step": "the step itself",
    "decoder": "the data loader. More --workers, more memory for the cache or `prepare --raw` may help",
    "link": "getting the crops to the GPUs: the link, or the core that queues the copies",
}


@click.command(cls=Command)
@device_options
@model_option
@config_option("precision")
def check(model: str, batch_size: int | None, gpus: list[int], cpu: bool, precision: GpuPrecision | None) -> None:
    """Test this machine's GPUs against NumPy, before trusting them with a long run.

    Without --gpus it uses the first two, or one of them twice. The batch defaults to 4 images.

    alexnet-cupy check --gpus 0 1
    """
    from alexnet_cupy.checks.findings import installed_versions
    from alexnet_cupy.pipelines.jobs.check import check

    versions = ", ".join(f"{name} {version}" for name, version in installed_versions().items())
    say(f"Python {platform.python_version()}, {versions}")
    tally: Counter[str] = Counter()
    for finding in check(model, batch_size or 4, gpus, cpu, precision):
        tally[finding.status] += 1
        status = finding.status.upper() if finding.status in ("failed", "warning") else finding.status
        say(f"{status:8} {finding.part:38} {finding.detail}")
    say(", ".join(f"{tally[status]} {status}" for status in ("passed", "failed", "skipped")) + ".")
    if tally["failed"]:
        raise SystemExit(1)


@click.command(cls=Command)
@model_option
@device_options
@config_option("precision")
@click.option("--data", type=PATH, metavar="DIR", help="A set or photos, for which the whole run's time is forecast.")
@feed_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def bench(model: str, batch_size: int | None, data: Path | None, as_json: bool, **flags: Any) -> None:
    """Measure the training step, the data loader and each layer.

    alexnet-cupy bench --gpus 0 1
    alexnet-cupy bench --gpus 0 1 --data prepared
    """
    from alexnet_cupy.backends.devices import choose_devices
    from alexnet_cupy.models.reading import read_model
    from alexnet_cupy.pipelines.jobs.bench import bench

    spec, devices = read_model(model), choose_devices(flags.pop("gpus"), flags.pop("cpu"), flags.pop("precision"))
    report = bench(spec, devices, batch_size, data, LoaderOptions(**flags))
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    speeds, matmul, memory = report["images_per_second"], report["matmul"], report["memory"]
    say(f"{report['model']}, batch {report['batch_size']}, on {report['devices']}")
    titles = ["step", f"feed alone ({report['loader']})", "feed and step", "step with plain im2col, one device"]
    say_table([(title, f"{speed:,.1f} images/s") for title, speed in zip(titles, speeds.values(), strict=True)])
    say(f"The step reaches {matmul['share']:.0%} of the matrix product's {matmul['ceiling_tflops']:.3g} TFLOP/s,")
    say(f"and {memory['share']:.0%} of a copy's {memory['ceiling_gb_per_second']:,.0f} GB/s.")
    say("")
    if sweep := report["hw_decoder_loads"]:
        rows = [(f"{row['load']:g}", f"{row['images_per_second']:,.1f} images/s") for row in sweep]
        say_table([("--hw-decoder-load", "feed alone"), *rows])
        say("")
    parts = ("forward", "backward", "weights")
    plain = {layer["layer"]: f"{sum(layer[part] for part in parts):.3f}" for layer in report["plain_im2col_layers_ms"]}
    table: list[tuple[str, ...]] = [("ms", *parts, "total", "with plain im2col")]
    for layer in report["layers_ms"]:
        times = [layer[part] for part in parts]
        table.append(
            (layer["layer"], *(f"{ms:.3f}" if ms else "" for ms in (*times, sum(times))), plain.get(layer["layer"], ""))
        )
    say_table(table)
    if run := report["run"]:
        time = f"{run['hours']:,.1f} hours" if run["hours"] >= 1 else f"{60 * run['hours']:.2g} minutes"
        say("")
        say(f"{run['epochs']} epochs on {run['images']:,} images, {run['cached_share']:.0%} cached, would take {time}.")
        say(f"The limit is {_LIMITS[run['limit']]}.")
