"""Writes the report's HTML page from the templates. Every picture is embedded, and every name is escaped."""

from base64 import b64encode
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from alexnet_cupy import system
from alexnet_cupy.checkpoint.state import file_name
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.figures.curves import draw_panel, run_marker
from alexnet_cupy.figures.drawing import write_picture
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.pipelines.jobs.compare import about_errors, about_known_run, error_table
from alexnet_cupy.pipelines.jobs.verdict import verdict
from alexnet_cupy.pipelines.views import health
from alexnet_cupy.pipelines.views.mistakes import MAX_MATRIX, Mistakes
from alexnet_cupy.pipelines.views.report import Chapter
from alexnet_cupy.pipelines.views.settings import compare_settings
from alexnet_cupy.text import printable

PHOTO_PIXELS = 256

ClassRow = tuple[str, str, list[float | None]]
"""A class's name, its number of photos and each run's error rate."""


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
        png=partial(_data_url, kind="png"),
        jpeg=jpeg,
        percent="{:.0%}".format,
        count="{:,}".format,
        method=_method,
        quote=system.quote,
    )
    runs = [chapter.run for chapter in chapters]
    known_run = about_known_run(runs)
    page = templates.get_template("page.html").render(
        version=version("alexnet-cupy"),
        chapters=chapters,
        runs=runs,
        verdict=verdict(runs),
        known_run=known_run,
        about_errors=about_errors(runs),
        results=error_table(runs),
        settings=compare_settings(runs),
        class_tables=_class_tables(chapters),
        max_matrix=MAX_MATRIX,
        draw_panel=partial(draw_panel, [run.curve for run in runs], bool(known_run)),
        run_marker=run_marker,
        health=health,
    )
    with replacing(path) as stream:
        stream.write(page.encode())


def _data_url(picture: Any, kind: str, **options: Any) -> str:
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture).resize((PHOTO_PIXELS, PHOTO_PIXELS), Image.Resampling.LANCZOS)
    write_picture(picture, stream := BytesIO(), f".{kind}", **options)
    return f"data:image/{kind};base64,{b64encode(stream.getvalue()).decode()}"


def _method(file: WeightsFile) -> str:
    """Says what was done, to follow "This is"."""
    if made := file.adaptation:
        return (
            f"{file.model.name}, pretrained ({file_name(made.origin)}) and adapted: a new last layer was fitted "
            f"to {made.train_images:,} photos in {len(file.classes):,} classes. Its other layers are unchanged."
        )
    if not (run := file.settings):
        return f"{file.model.name}, from weights that do not record their training."
    flags = ", ".join(["pretrained" if run.init else "from random weights", *run.departures])
    photos = f"{run.train_images:,} photos in {len(file.classes):,} classes"
    epochs, in_vain = len(file.run_state.history), file.run_state.history and file.run_state.best_step == 0
    outcome = " No epoch beat the net that it began with, so that net is the one reported." if in_vain else ""
    return f"{file.model.name} ({flags}), trained for {epochs} of {run.epochs} epochs on {photos}.{outcome}"


def _class_tables(chapters: Sequence[Chapter]) -> list[tuple[list[str], bool, list[ClassRow]]]:
    """Returns the names of some runs, whether they were cross-validated, and their rows, for each set of classes."""
    groups: dict[tuple[bool, tuple[str, ...]], dict[str, Mistakes]] = {}
    for chapter in chapters:
        if mistakes := chapter.by_class:
            key = bool(chapter.run.adaptation), tuple(mistakes.names[: mistakes.classes])
            groups.setdefault(key, {})[chapter.run.name] = mistakes
    return [(list(runs), is_adapted, _class_rows(list(runs.values()))) for (is_adapted, _), runs in groups.items()]


def _class_rows(runs: Sequence[Mistakes]) -> list[ClassRow]:
    rows = []
    for label, by_run in enumerate(zip(*(mistakes.class_errors() for mistakes in runs), strict=True)):
        photos, errors = [count for count, _ in by_run], [error if count else None for count, error in by_run]
        if any(photos):  # the runs' counts differ if they have learnt from different photos
            counts = " to ".join(f"{count:,}" for count in sorted({min(photos), max(photos)}))
            rows.append((runs[0].names[label], counts, errors))
    return sorted(rows, key=lambda row: -fmean(error for error in row[2] if error is not None))
