"""Options that several commands share."""

import os
import re
from collections.abc import Callable, Sequence
from math import isfinite
from pathlib import Path
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

import alexnet_cupy
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.locking import require_no_loop
from alexnet_cupy.files.outputs import PICTURES, require_replaceable

Function = TypeVar("Function", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)

_IDS = re.compile(r"[0-9,]+")


class DeviceCommand(click.Command):
    """Lets `--gpus` take ids up to the first word that is none, which click cannot do itself."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if joined and joined[-1].startswith("--gpus=") and _IDS.fullmatch(word):
                joined[-1] += f",{word}"
            elif joined and joined[-1] == "--gpus":
                joined[-1] += f"={word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def _parse_ids(context: click.Context, option: click.Parameter, text: str | None) -> list[int]:
    ids = (text or "").replace(",", " ").split()
    if text is not None and not (ids and all(_IDS.fullmatch(word) for word in ids)):
        raise click.BadParameter(f"{text!r} is not a list of GPU ids, such as 0 1.")
    return [int(word) for word in ids]


def finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    """click's ranges let "nan" through."""
    if value is not None and not isfinite(value):
        raise click.BadParameter(f"{value} is not a number.")
    return value


def _all_of(*options: Callable[[Function], Function]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def output_option(name: str, endings: Sequence[str], help: str, **settings: Any) -> Callable[[Function], Function]:
    """Checked before the work begins. The ending keeps a slip such as `--out run/best.h5` from destroying anything."""

    def check(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
        if path and not context.resilient_parsing:
            _require_writable(path, name, endings)
        return path

    return click.option(name, type=PATH, metavar="FILE", callback=check, help=help, **settings)


def _require_writable(path: Path, name: str, endings: Sequence[str]) -> None:
    if path.suffix.lower() not in endings:
        raise AlexNetError(f"{path} is no name for {name}. End it in {' or '.join(endings[:2])}.")
    require_no_loop(path, name)
    if not path.parent.is_dir():
        raise AlexNetError(f"Cannot write {path}: there is no folder {path.parent}. Make it first.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        cause = "it is a folder" if path.is_dir() else "its folder is read-only"
        raise AlexNetError(f"Cannot write {path}: {cause}. Choose another {name}.")
    require_replaceable(path, name)


def default_picture(stem: str) -> Path:
    _require_writable(out := Path(f"{stem}.png"), "--out", PICTURES)
    return out


def complete_model(context: click.Context, option: click.Parameter, start: str) -> list[CompletionItem]:
    presets = sorted(path.stem for path in (Path(alexnet_cupy.__file__).parent / "models").glob("*.toml"))
    return [CompletionItem(name) for name in presets if name.startswith(start)] or [CompletionItem(start, "file")]


images_argument = click.argument(
    "images", nargs=-1, required=True, type=click.Path(readable=False, path_type=Path), metavar="IMAGE..."
)
data_option = click.option(
    "--data", type=PATH, default="prepared", metavar="DIR", help="The set that `prepare` wrote, or a folder of photos."
)
weights_option = click.option(
    "--weights",
    type=PATH,
    metavar="FILE|NAME",
    help="A file, or ImageNet's by name: caffe or torchvision.  [default: run/best.h5, else run/last.h5]",
)
model_option = click.option(
    "--model",
    default="alexnet",
    metavar="NAME|FILE",
    shell_complete=complete_model,
    help="A preset (see `info`) or a TOML file.",
)
precision_option = click.option(
    "--precision",
    type=click.Choice(["fp32", "tf32", "bf16", "fp16"]),
    help="[default: bf16; fp16 on older GPUs; fp32 on the CPU]",
)
device_options = _all_of(
    click.option(
        "--gpus", metavar="ID...", callback=_parse_ids, help="One GPU, or two with a column each. `train` takes more."
    ),
    click.option("--cpu", is_flag=True, help="Use the CPU even if there is a GPU."),
    click.option(
        "--batch-size", type=click.IntRange(1, 65536), metavar="N", help="Images in a step, on all devices together."
    ),
)
feed_options = _all_of(
    click.option(
        "--loader",
        type=click.Choice(["dali", "pillow"]),
        help="What streams the images.  [default: the set's raw pixels if any, else dali on a GPU]",
    ),
    click.option(
        "--workers",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="Decoding threads.  [default: one per core, up to 16]",
    ),
    click.option(
        "--hw-decoder-load",
        type=click.FloatRange(0, 1),
        callback=finite,
        default=0.65,
        metavar="F",
        help="DALI's share of JPEGs for the card's hardware decoder.",
    ),
)
ensemble_options = _all_of(
    click.option(
        "--weights",
        type=PATH,
        multiple=True,
        metavar="FILE|NAME",
        help="A file, or ImageNet's by name: caffe or torchvision. Repeat it to average several nets.  "
        "[default: run/best.h5, else run/last.h5]",
    ),
    click.option(
        "--crops",
        type=click.Choice([1, 10]),
        default=1,
        help="The centre crop; or it and the corners, each also mirrored.",
    ),
)
