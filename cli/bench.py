"""`alexnet-cupy bench`"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import click

from alexnet_cupy.cli.options import PATH, DeviceCommand, device_options, feed_options, model_option, precision_option
from alexnet_cupy.cli.terminal import note, say, say_table

if TYPE_CHECKING:
    from alexnet_cupy.backends.interface import Device, Precision
    from alexnet_cupy.models.schema import ModelSpec
    from alexnet_cupy.pipelines.feeds.choice import FeedOptions, Loader
    from alexnet_cupy.pipelines.prepared.split import Split


@click.command(cls=DeviceCommand)
@model_option
@device_options
@precision_option
@click.option("--data", type=PATH, metavar="DIR", help="A prepared set for the feed.  [default: drawn pictures]")
@feed_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def bench(
    model: str,
    gpus: list[int],
    cpu: bool,
    batch_size: int | None,
    precision: "Precision | None",
    data: Path | None,
    loader: "Loader | None",
    workers: int | None,
    hw_decoder_load: float,
    as_json: bool,
) -> None:
    """Measure the training step, the feed and each layer.

    \b
    Example:
      alexnet-cupy bench --gpus 0 1
      alexnet-cupy bench --data prepared --workers 16
    """
    from alexnet_cupy.backends.choice import choose_devices, describe
    from alexnet_cupy.models.reading import read_model
    from alexnet_cupy.pipelines.feeds.choice import FeedOptions, choose_loader
    from alexnet_cupy.pipelines.prepared.split import open_split, require_fit
    from alexnet_cupy.pipelines.preparing.synthetic import synthetic_set

    spec, devices = read_model(model), choose_devices(gpus, cpu, precision)
    batch_size = batch_size or spec.training.batch_size
    with TemporaryDirectory() as scratch:
        folder = data or synthetic_set(Path(scratch), spec.input.size, train=32, val=1)
        require_fit(spec, split := open_split(folder, "train"))
        feed = FeedOptions(choose_loader(loader, devices[0], [split]), workers, hw_decoder_load, may_cache=False)
        note(f"Measuring {spec.name} on {describe(devices)}.")
        report = {"model": spec.name, "devices": describe(devices), "batch_size": batch_size, "loader": feed.loader}
        report |= _measure(spec, devices, batch_size, split, feed)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def _measure(
    model: "ModelSpec", devices: Sequence["Device"], batch_size: int, split: "Split", feed: "FeedOptions"
) -> dict[str, Any]:
    from alexnet_cupy.checks import speed
    from alexnet_cupy.layers.convolution import Convolution
    from alexnet_cupy.pipelines.jobs.feed_speed import feed_rates, sweep_hardware_share

    flops, bandwidth = speed.matmul_ceiling(devices[0]), speed.bandwidth_ceiling(devices[0])
    cards, classes = len({device.gpu_id for device in devices}), max(speed.CLASSES, len(split.classes))

    # Layers are timed on one device. Only one network exists at a time.
    network = speed.bench_network(model, devices[:1], batch_size, classes, compact=False)
    plain_layers = speed.layer_times(network, lambda layer: isinstance(layer, Convolution))
    plain_seconds = speed.step_seconds(network)
    del network
    network = speed.bench_network(model, devices[:1], batch_size, classes)
    layers, seconds, step_bytes = (speed.layer_times(network), speed.step_seconds(network), speed.step_bytes(network))
    if len(devices) == 2:
        del network
        network = speed.bench_network(model, devices, batch_size, classes)
        seconds = speed.step_seconds(network)
    # The step's timing has trained the net on one batch of noise, so the feed gets a new one.
    del network
    network = speed.bench_network(model, devices, batch_size, classes)
    feed_alone, together = feed_rates(network, split, feed)
    is_on_card = feed.loader == "dali" and devices[0].gpu_id is not None
    sweep = sweep_hardware_share(network, split, feed) if is_on_card else {}
    return {
        "images_per_second": {
            "step": batch_size / seconds,
            "feed": feed_alone,
            "feed_and_step": together,
            "plain_im2col_step": batch_size / plain_seconds,
        },
        "hw_decoder_loads": [{"load": load, "images_per_second": rate} for load, rate in sweep.items()],
        "matmul": {
            "ceiling_tflops": flops / 1e12,
            "share": speed.step_flops(model, classes, batch_size) / seconds / flops / cards,
        },
        "memory": {"ceiling_gb_per_second": bandwidth / 1e9, "share": step_bytes / seconds / bandwidth / cards},
        "layers_ms": [asdict(layer) for layer in layers],
        "plain_im2col_layers_ms": [asdict(layer) for layer in plain_layers],
    }


def _print(report: dict[str, Any]) -> None:
    rates, matmul, memory = report["images_per_second"], report["matmul"], report["memory"]
    say(f"{report['model']}, batch {report['batch_size']}, on {report['devices']}")
    titles = ["step", f"feed alone ({report['loader']})", "feed and step", "step with plain im2col, one device"]
    say_table([(title, f"{rate:,.1f} images/s") for title, rate in zip(titles, rates.values(), strict=True)])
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
