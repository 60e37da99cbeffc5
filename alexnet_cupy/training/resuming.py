"""Which changes to the command a run can go on with, and what they do to its schedule."""

import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alexnet_cupy.checkpoint.state import Settings, TrainerState, file_name
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.schema import ModelSpec

log = logging.getLogger(__name__)

_FIXED = ("freeze", "without", "activation", "batch_size", "schedule", "warmup", "balance", "seed")
_FREE = ("devices", "precision", "loader", "lr", "epochs")


def resumed_state(saved: WeightsFile, model: ModelSpec, settings: Settings, run: Path) -> TrainerState:
    if not (saved.settings and saved.state and saved.momentum):
        raise AlexNetError(f"The checkpoint in {run} has no momentum, so it cannot be resumed. Choose another --run.")
    if difference := next(_differences(saved.model, saved.settings, model, settings), None):
        raise AlexNetError(
            f"The run in {run} cannot continue, because {difference}. Repeat its command, or choose another --run."
        )
    for name in _FREE:
        if (old := getattr(saved.settings, name)) != (new := getattr(settings, name)):
            log.info("Changed at step %s: %s, from %s to %s.", f"{saved.step:,}", name, old, new)

    state = saved.state.model_copy(deep=True)
    if settings.epochs != saved.settings.epochs:
        state.schedule.extend(saved.step, settings.total_steps, model.training)
    if settings.lr != saved.settings.lr:
        state.schedule.set_lr(saved.step, settings.lr)
    elif settings.epochs != saved.settings.epochs and state.schedule.kind == "cosine":
        rate = state.schedule.at(saved.step, model.training)
        if rate < settings.lr / 100 and saved.step >= state.schedule.warmup:
            log.warning("The cosine has fallen to %.2g, so more epochs will change little. Give a new --lr too.", rate)
    return state


def key_of(init: str | None) -> str | None:
    return init and f"{zlib.crc32(init.encode()):08x}"


def _differences(old_model: ModelSpec, old: Settings, model: ModelSpec, new: Settings) -> Iterator[str]:
    # A file may be renamed, so a new name is only named if it comes with other contents.
    edits = [*_edits(old_model.model_dump(exclude={"name"}), model.model_dump(exclude={"name"}), "")]
    has_same_init = (old.init_key or key_of(old.init)) == new.init_key
    if edits and old_model.name != model.name and has_same_init:
        yield f"--model was {old_model.name} and is now {model.name}"
    if old.data != new.data:
        yield "--data is not the prepared set that it began with, or its photos have changed"
    if not has_same_init:
        before, after = _as_typed(file_name(old.init)), _as_typed(new.init)
        yield f"--init was {before} and is now {after}" + " by another path" * (before == after)
    for name in _FIXED:
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            yield f"--{name.replace('_', '-')} was {_as_typed(was)} and is now {_as_typed(now)}"
    if new.epochs < old.epochs:
        yield f"--epochs was {old.epochs} and is now {new.epochs}; it may only grow (--steps stops a run early)"
    yield from edits


def _as_typed(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value in (None, []) else ", ".join(value) if isinstance(value, list) else str(value)


def _edits(old: Any, new: Any, place: str) -> Iterator[str]:
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        old, new = dict(enumerate(old, 1)), dict(enumerate(new, 1))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _edits(old.get(key), new.get(key), f"{place}.{key}".lstrip("."))
    elif place == "layers":
        yield f"the model had {len(old)} layers and now has {len(new)}"
    elif old != new:
        before, after = ("the default" if value is None else value for value in (old, new))
        yield f"the model's {place} was {before} and is now {after}"
