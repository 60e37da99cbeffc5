"""Fills the report's `page.html`. Every picture goes into the file, and every name is escaped."""

from base64 import b64encode
from collections.abc import Sequence
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from alexnet_cupy.checkpoint.state import file_name
from alexnet_cupy.figures.curves import draw_panel, mark_of
from alexnet_cupy.figures.drawing import write_picture
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.models.schema import ModelSpec, NamedSpec
from alexnet_cupy.pipelines.jobs.compare import Run, table
from alexnet_cupy.pipelines.views.augmentation import draw_batch
from alexnet_cupy.pipelines.views.maps import draw_journey
from alexnet_cupy.pipelines.views.mistakes import MAX_MATRIX
from alexnet_cupy.pipelines.views.report import Chapter
from alexnet_cupy.pipelines.views.units import draw_units
from alexnet_cupy.text import printable

UNSET = "-"
_SET_BY_FLAGS = {"batch_size", "epochs", "learning_rate", "schedule", "warmup", "milestones"}

PHOTO_PIXELS = 256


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


class ClassRow(NamedTuple):
    name: str
    photos: str
    """A range, if the runs have learnt from different ones."""
    errors: list[float | None]
    """One for each run that was scored."""


def write_page(path: Path, chapters: Sequence[Chapter]) -> None:
    pages = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # a macro's markup is a subclass
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(png=_as_png, jpeg=_as_jpeg, percent="{:.0%}".format, count="{:,}".format)
    drawers = {own.__name__: own for own in (draw_batch, draw_journey, draw_panel, draw_units, mark_of)}
    runs, scored = [chapter.run for chapter in chapters], [chapter for chapter in chapters if chapter.views]
    page = pages.get_template("page.html").render(
        version=version("alexnet-cupy"),
        chapters=chapters,
        runs=runs,
        results=table(runs),
        settings=compare_settings(runs),
        scored=scored,
        class_rows=_class_rows(scored),
        max_matrix=MAX_MATRIX,
        **drawers,
    )
    with replacing(path) as draft:
        draft.write(page.encode())


def _class_rows(scored: Sequence[Chapter]) -> list[ClassRow]:
    """The hardest first. All the runs were scored on the same data."""
    mistakes = [chapter.views.mistakes for chapter in scored if chapter.views]
    rows = []
    for label, by_run in enumerate(zip(*(own.class_errors() for own in mistakes), strict=True)):
        photos, errors = [count for count, _ in by_run], [error if count else None for count, error in by_run]
        counts = " to ".join(f"{count:,}" for count in sorted({min(photos), max(photos)}))
        rows += [ClassRow(mistakes[0].names[label], counts, errors)] if any(photos) else []
    return sorted(rows, key=lambda row: -sum(filter(None, row.errors)))


def _as_png(picture: Any) -> str:
    return _embedded(picture, "png")


def _as_jpeg(picture: Any) -> str:
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture).resize((PHOTO_PIXELS, PHOTO_PIXELS), Image.Resampling.LANCZOS)
    return _embedded(picture, "jpeg", quality=82, subsampling="4:4:4")


def _embedded(picture: Any, kind: str, **options: Any) -> str:
    write_picture(picture, stream := BytesIO(), f".{kind}", **options)
    return f"data:image/{kind};base64,{b64encode(stream.getvalue()).decode()}"
