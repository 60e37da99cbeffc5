"""Reads and validates a model from a preset or a file, and applies the paper's ablations to it."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, get_args

import numpy as np
from pydantic import ValidationError

from alexnet_cupy.config import Fit
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.schema import Activation, LayerSpec, ModelSpec, NamedSpec, PoolSpec
from alexnet_cupy.models.shapes import shape_layers
from alexnet_cupy.text import decoded

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"), key=lambda p: p.stem)}
MAX_FILE_BYTES = 100_000
MAX_DOTS = 500  # in a line. The parser's memory grows with the square of a dotted key's length.
_STORED_IN_FLOAT32 = {"mean", "scale", "weight_std", "bias", "lighting_std"}


def read_model(name_or_path: str) -> ModelSpec:
    path = PRESETS.get(name_or_path, Path(name_or_path))
    if not path.is_file():
        raise AlexNetError(
            f"There is no preset or model file called {name_or_path}. The presets are {', '.join(PRESETS)}."
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise AlexNetError(f"{path} is not a model file: a model file is TOML of at most {MAX_FILE_BYTES:,} bytes.")
    text = decoded(path.read_bytes(), path)
    if any(line.count(".") > MAX_DOTS for line in text.split("\n")):
        raise AlexNetError(f"{path} is not a model file: a line may have at most {MAX_DOTS} dots.")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise AlexNetError(f"{path} is not TOML ({error}). Correct it.") from error
    model = validate_model({"name": path.stem, **table}, str(path))
    _require_float32(model, path)
    return model


def _require_float32(model: ModelSpec, path: Path) -> None:
    """This check is not in the schema, because models stored in existing weights files must still open."""
    for part in (model.input, *model.layers, model.training):
        for key, value in part.model_dump(include=_STORED_IN_FLOAT32).items():
            if not isinstance(value, str) and np.abs(value).max() > float(np.finfo(np.float32).max):
                raise AlexNetError(f"The model in {path} is not valid: {key} is too large for fp32. Lower it.")


def validate_model(table: Any, origin: str) -> ModelSpec:
    try:
        model = ModelSpec.model_validate(table)
    except ValidationError as error:
        raise AlexNetError(
            f"The model in {origin} is not valid: {first_problem(error)}. See docs/models.md for the schema."
        ) from error
    shape_layers(model, classes=1)
    return model


def first_problem(error: ValidationError) -> str:
    # A misspelt key also makes the right one missing; the misspelling is the cause.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    # pydantic counts from 0, and adds the type that it was trying, such as "constrained-int".
    place = [str(p + 1 if isinstance(p, int) else p) for p in problem["loc"] if not set(str(p)) & set("[-")]
    message = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
    return ": ".join(filter(None, [".".join(place), message.removeprefix("Value error, ")]))


def ablate(model: ModelSpec, without: Collection[str] = (), activation: Activation | None = None) -> ModelSpec:
    def edit(layer: LayerSpec) -> LayerSpec:
        if "overlap" in without and isinstance(layer, PoolSpec) and layer.kernel > layer.stride:
            # Section 3.4 compares z = 3, s = 2 with z = 2, s = 2.
            padding = tuple(min(edge, layer.stride - 1) for edge in layer.edges)
            return layer.model_copy(update={"kernel": layer.stride, "padding": padding})
        if activation and isinstance(layer, NamedSpec) and layer.activation != "none":
            return layer.model_copy(update={"activation": activation})
        return layer

    training = model.training
    if "lighting" in without:
        training = training.model_copy(update={"lighting": "none"})
    training = training.model_copy(update={idea: False for idea in ("crops", "mirrors") if idea in without})
    layers = tuple(edit(layer) for layer in model.layers if layer.type not in without)
    return model.model_copy(update={"layers": layers, "training": training})


def with_fit(model: ModelSpec, fit: Fit | None) -> ModelSpec:
    if fit not in (None, *get_args(Fit)):
        raise AlexNetError(f'fit is {fit!r}. Give "crop" or "whole".')
    if not fit or (fit == "whole") == (model.input.resize == "whole"):
        return model
    resize = "whole" if fit == "whole" else "shorter-side"
    return model.model_copy(update={"input": model.input.model_copy(update={"resize": resize})})


def with_mirrors(model: ModelSpec, mirrors: bool) -> ModelSpec:
    return model.model_copy(update={"training": model.training.model_copy(update={"mirrors": mirrors})})
