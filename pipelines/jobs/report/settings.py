"""What each run was asked to do, sorted into what differs and what all share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from alexnet_cupy.checkpoint.state import file_name
from alexnet_cupy.models.schema import ModelSpec, NamedSpec
from alexnet_cupy.pipelines.jobs.compare import Run

UNSET = "-"
_SET_BY_FLAGS = {"batch_size", "epochs", "learning_rate", "schedule", "warmup", "milestones"}


class SettingsTable(NamedTuple):
    differing: list[Sequence[str]]
    """The setting's name, then each run's value."""
    shared: list[Sequence[str]]


def compare_settings(runs: Sequence[Run]) -> SettingsTable:
    known = [_settings_of(run) for run in runs]
    table = SettingsTable([], [])
    for name in dict.fromkeys(name for own in known for name in own):
        values = [own.get(name, UNSET) if own else "?" for own in known]
        if len(distinct := {value for value, own in zip(values, known, strict=True) if own}) > 1:
            table.differing.append([name, *values])
        elif distinct != {UNSET}:
            table.shared.append([name, *distinct])
    return table


def _settings_of(run: Run) -> dict[str, str]:
    if not (file := run.header):
        return {}
    values: dict[str, Any] = {"model": file.model.name, "classes": len(file.classes)}
    if made := file.settings or file.adaptation:
        values |= made.model_dump(exclude={"val_top1_error", "init_key"}) | {"data": f"set {made.data[:8]}"}
        values |= {name: file_name(values[name]) for name in values.keys() & {"init", "origin"}}
    if file.state:
        schedule = file.state.schedule
        unused = set() if schedule.kind == "plateau" else {"plateau_patience", "plateau_drops"}
        values["rate divided at steps"] = [step for step in schedule.milestones if step < schedule.end]
        values |= file.model.training.model_dump(exclude=_SET_BY_FLAGS | unused)
    values["mirrors"] = file.model.training.mirrors  # `adapt` chooses this too
    values |= {"columns": file.model.columns} | file.model.input.model_dump()
    return {name.replace("_", " "): _in_words(value) for name, value in values.items()} | _layers(file.model)


def _layers(model: ModelSpec) -> dict[str, str]:
    """One that has no name is known by the last that has, so that leaving one out does not shift the others."""
    layers, named = {}, ""
    for spec in model.layers:
        named = spec.name if isinstance(spec, NamedSpec) else named
        key = f"layer {named}" if isinstance(spec, NamedSpec) else f"{spec.type} after {named}"
        while key in layers:
            key += ", again"
        options = spec.model_dump(exclude={"name", "type"}, exclude_defaults=True)
        layers[key] = "; ".join([spec.type, *(f"{name} {_in_words(value)}" for name, value in options.items())])
    return layers


def _in_words(value: Any) -> str:
    if value is None or value is False or value == []:
        return UNSET
    if isinstance(value, list | tuple):
        return ", ".join(map(_in_words, value))
    return "yes" if value is True else f"{value:g}" if isinstance(value, float) else str(value)
