"""Options that several commands share."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from inspect import cleandoc
from math import isfinite
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from click.shell_completion import CompletionItem

import alexnet_cupy
from alexnet_cupy.config import TrainConfig
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.atomic import wait_until_closed
from alexnet_cupy.files.outputs import PICTURES, require_no_loop, require_replaceable

Function = TypeVar("Function", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)

_IDS = re.compile(r"[0-9,]+")


class Command(click.Command):
    """Its docstring ends in examples. Its `--gpus` takes any number of ids, which click cannot do itself."""

    def __init__(self, name: str, help: str, **settings: Any) -> None:
        text, *examples = cleandoc(help).split("\nalexnet-cupy ")
        super().__init__(name, help="\n  alexnet-cupy ".join([f"{text}\n\b\nExample:", *examples]), **settings)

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


class EnsembleCommand(Command):
    """Lets one `--weights` take all that a shell's glob gives it, up to the next flag or photo."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_photos = any(isinstance(parameter, click.Argument) for parameter in self.params)
        words: list[str] = []
        for word in args:
            if word.startswith("--weights="):
                words.append("--weights")
                word = word.partition("=")[2]
            elif words[-2:-1] == ["--weights"] and not word.startswith("-") and (not takes_photos or _is_net(word)):
                words.append("--weights")
            words.append(word)
        return super().parse_args(ctx, words)


def _is_net(path: str) -> bool:
    from alexnet_cupy.checkpoint.run_folder import RunFolder

    return path.endswith(".h5") or (os.path.isdir(path) and bool(RunFolder(Path(path)).files()))  # noqa: PTH112


def _parse_numbers(example: str, context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None or (text == "all" and option.name == "keep_epochs"):
        return text
    if not re.fullmatch(r"[, ]*([0-9]{1,9}([, ]+|$))+", text):
        raise click.BadParameter(f"{text!r} is not a list of {example}.")
    return list(map(int, re.findall("[0-9]+", text)))


def _finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    """click's ranges let "nan" through."""
    if value is not None and not isfinite(value):
        raise click.BadParameter(f"{value} is not a number.")
    return value


def config_option(name: str, **overrides: Any) -> Callable[[Function], Function]:
    """Makes the option for one of `TrainConfig`'s fields, from its type and its limits."""
    (field,) = (field for field in fields(TrainConfig) if field.name == name)
    flag, about = f"--{name.replace('_', '-')}", field.metadata
    kinds = get_args(field.type) or (field.type,)
    settings: dict[str, Any] = {"help": about["help"], "metavar": about["metavar"], "default": field.default}
    if name == "gpus":
        settings |= {"default": None, "callback": lambda *given: _parse_numbers("GPU ids, such as 0 1", *given) or []}
    elif name == "keep_epochs":
        settings |= {"callback": partial(_parse_numbers, "epochs, such as 0,2,5, or the word all")}
    elif name == "model":
        settings |= {"shell_complete": complete_model}
    elif name == "sample_range":
        settings |= {"type": float, "nargs": 2}
    elif bool in kinds:
        flag += f"/--no-{flag[2:]}" if field.default is None else ""
        settings |= {"is_flag": True}
    elif choices := [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]:
        settings |= {"type": click.Choice(choices), "multiple": field.default == ()}
    elif int in kinds:
        settings |= {"type": click.IntRange(about["ge"], about.get("le"))}
    elif float in kinds:
        limits = click.FloatRange(about.get("ge", about.get("gt")), about.get("le"), min_open="gt" in about)
        settings |= {"type": limits, "callback": _finite}
    elif os.PathLike[str] in kinds:
        settings |= {"type": PATH}
    return click.option(flag, **settings | overrides)


def net_options(with_weights: bool = True, batch: int | None = None, **fit: Any) -> Callable[[Function], Function]:
    """Gives a command the flags that `open_net` takes. The keywords change `--fit`."""
    seeing = config_option("fit", **fit), config_option("sample_range")
    devices = config_option("gpus"), config_option("cpu"), config_option("batch_size", default=batch)
    return _all_of(*[weights_option] * with_weights, *seeing, *devices)


def _all_of(*options: Callable[[Function], Function]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def output_option(name: str, endings: Sequence[str], help: str, **settings: Any) -> Callable[[Function], Function]:
    """Makes an option for a file to write. It is checked before the work, so `--out run/best.h5` destroys nothing."""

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
    wait_until_closed(path)


def default_picture(stem: str | Path) -> Path:
    _require_writable(out := Path(f"{stem}.png"), "--out", PICTURES)
    return out


def complete_model(context: click.Context, option: click.Parameter, start: str) -> list[CompletionItem]:
    presets = sorted(path.stem for path in (Path(alexnet_cupy.__file__).parent / "models").glob("*.toml"))
    return [CompletionItem(name) for name in presets if name.startswith(start)] or [CompletionItem(start, "file")]


PHOTO = click.Path(readable=False, path_type=Path)
images_argument = click.argument("images", nargs=-1, required=True, type=PHOTO, metavar="IMAGE...")
data_option = config_option(
    "data", default=None, help="A prepared set, or a folder of photos.  [default: the run's own, else prepared]"
)
split_option = click.option(
    "--split", metavar="NAME", help="train, val or test.  [default: val; of photos with no splits, all]"
)
_WEIGHTS = "A file, a run folder, or ImageNet's by name: caffe or torchvision."
weights_flag = partial(click.option, "--weights", type=PATH, metavar="FILE|NAME")
weights_option = weights_flag(help=f"{_WEIGHTS}  [default: run]")
model_option = config_option("model", default="alexnet", help="A preset (see `info`) or a TOML file.")
device_options = _all_of(*map(config_option, ("gpus", "cpu", "batch_size")))
train_options = _all_of(*(config_option(field.name) for field in fields(TrainConfig)))
feed_options = _all_of(*map(config_option, ("loader", "workers", "hw_decoder_load", "cache_gb")))
ensemble_options = _all_of(
    weights_flag(multiple=True, help=f"{_WEIGHTS} Several, as in runs/*, are averaged.  [default: run]"),
    click.option(
        "--crops", type=click.Choice([1, 10]), default=1, help="The centre crop; or it and the corners, mirrored too."
    ),
    net_options(with_weights=False),
)
