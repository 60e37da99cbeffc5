"""`train`'s flags as Python's keywords: held to the limits that click holds the command to."""

import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, NonNegativeInt, ValidationError

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.schema import Schedule
from alexnet_cupy.pipelines.feeds.loaders import FeedOptions
from alexnet_cupy.pipelines.jobs.starting_point import Request
from alexnet_cupy.training.replicas import Placement

_AS_TEXT = BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
_ONE_OR_MANY = BeforeValidator(lambda value: [] if value is None else [value] if np.isscalar(value) else value)


class _Keywords(BaseModel):
    data: Annotated[Path, _AS_TEXT]
    run: Annotated[Path, _AS_TEXT]
    model: Annotated[str | None, _AS_TEXT]
    init: Annotated[Path | None, _AS_TEXT]
    freeze: str | None
    gpus: Annotated[list[NonNegativeInt], _ONE_OR_MANY]
    cpu: bool
    batch_size: int | None = Field(ge=1, le=65536)
    gpus_per_replica: int | None = Field(ge=1, le=2)
    epochs: int | None = Field(ge=1, le=1_000_000)
    lr: FiniteFloat | None = Field(gt=0)
    schedule: Schedule | None
    warmup: NonNegativeInt | None
    balance: bool | None
    seed: int = Field(ge=0, lt=2**32)
    steps: NonNegativeInt | None
    without: Annotated[list[Literal["lrn", "overlap", "dropout", "lighting", "crops", "mirrors"]], _ONE_OR_MANY]
    activation: Literal["relu", "tanh", "sigmoid"] | None
    tensorboard: bool
    precision: Literal["fp32", "tf32", "bf16", "fp16"] | None
    loader: Literal["dali", "pillow"] | None
    workers: int | None = Field(ge=1, le=1024)
    hw_decoder_load: FiniteFloat = Field(ge=0, le=1)
    no_cache: bool
    on_epoch: Callable[..., object] | None


def read_keywords(given: Mapping[str, Any]) -> tuple[Request, Placement, FeedOptions]:
    try:
        flags = _Keywords.model_validate(dict(given))
    except ValidationError as error:
        problem = error.errors()[0]
        name, wanted = str(problem["loc"][0]), problem["msg"].replace("Input", "It", 1)
        if name in ("data", "run", "init"):
            wanted = "It should be a path"
        raise AlexNetError(f"{name} is {reprlib.repr(given[name])}. {wanted}.") from None
    return (
        Request(**{field.name: getattr(flags, field.name) for field in fields(Request)}),
        Placement(*(getattr(flags, name) for name in Placement._fields)),
        FeedOptions(flags.loader, flags.workers, flags.hw_decoder_load, may_cache=not flags.no_cache),
    )
