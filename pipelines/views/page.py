"""Writes the report's HTML page from the templates. Every picture is embedded, and every name is escaped."""

from base64 import b64encode
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from alexnet_cupy.checkpoint.state import file_name
from alexnet_cupy.figures.curves import draw_panel, run_marker
from alexnet_cupy.figures.drawing import write_picture
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.models.schema import ModelSpec, NamedSpec
from alexnet_cupy.pipelines.jobs.compare import Run, error_table
from alexnet_cupy.pipelines.views.mistakes import MAX_MATRIX, Mistakes
from alexnet_cupy.pipelines.views.report import Chapter
from alexnet_cupy.text import printable

UNSET = "-"
_SET_BY_FLAGS = {"batch_size", "epochs", "learning_rate", "schedule", "warmup", "milestones"}
PHOTO_PIXELS = 256


def write_page(path: Path, chapters: Sequence[Chapter]) -> None:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,  # a macro's markup is a subclass
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jpeg = partial(_data_url, kind="jpeg", quality=82, subsampling="4:4:4")
    templates.filters.update(
        png=partial(_data_url, kind="png"), jpeg=jpeg, percent="{:.0%}".format, count="{:,}".format
    )
    runs = [chapter.run for chapter in chapters]
    page = templates.get_template("page.html").render(
        version=version("alexnet-cupy"),
        chapters=chapters,
        runs=runs,
        names=[run.name for run in runs],
        results=error_table(runs),
        settings=_compare_settings(runs),
        class_rows=_class_rows([chapter.mistakes for chapter in chapters if chapter.mistakes]),
        max_matrix=MAX_MATRIX,
        draw_panel=draw_panel,
        run_marker=run_marker,
    )
    with replacing(path) as stream:
        stream.write(page.encode())


def _data_url(picture: Any, kind: str, **options: Any) -> str:
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture).resize((PHOTO_PIXELS, PHOTO_PIXELS), Image.Resampling.LANCZOS)
    write_picture(picture, stream := BytesIO(), f".{kind}", **options)
    return f"data:image/{kind};base64,{b64encode(stream.getvalue()).decode()}"


def _class_rows(runs: Sequence[Mistakes]) -> list[tuple[str, str, list[float | None]]]:
    """Returns each class's name, its number of photos and each run's error rate. The hardest class is first."""
    rows = []
    for label, by_run in enumerate(zip(*(mistakes.class_errors() for mistakes in runs), strict=True)):
        photos, errors = [count for count, _ in by_run], [error if count else None for count, error in by_run]
        if any(photos):  # the runs' counts differ if they have learnt from different photos
            counts = " to ".join(f"{count:,}" for count in sorted({min(photos), max(photos)}))
            rows.append((runs[0].names[label], counts, errors))
    return sorted(rows, key=lambda row: -sum(filter(None, row[2])))


def _compare_settings(runs: Sequence[Run]) -> dict[str, list[list[str]]]:
    """Returns the "differing" settings as a name and each run's value, and the "shared" ones as a name and a value."""
    by_run = [_settings_of(run) for run in runs]
    differing, shared = [], []
    for name in dict.fromkeys(name for settings in by_run for name in settings):
        if len(distinct := {settings.get(name, UNSET) for settings in by_run if settings}) > 1:
            differing.append([name, *(settings.get(name, UNSET) if settings else "?" for settings in by_run)])
        elif distinct != {UNSET}:
            shared.append([name, *distinct])
    return {"differing": differing, "shared": shared}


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
        unused |= {"batch_norm_group"} if file.model.images_together == 1 else set()
        values["lr divided at steps"] = [step for step in schedule.milestones if step < schedule.end]
        values |= file.model.training.model_dump(exclude=_SET_BY_FLAGS | unused)
    values["mirrors"] = file.model.training.mirrors  # `adapt` chooses this too
    values |= {"columns": file.model.columns} | file.model.input.model_dump()
    return {name.replace("_", " "): _in_words(value) for name, value in values.items()} | _layers(file.model)


def _layers(model: ModelSpec) -> dict[str, str]:
    """Describes each layer. An unnamed one is keyed by the last named one, so that removing it shifts no other."""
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
