"""Fills `page.html`. Every picture goes into the file, and every name is escaped."""

from base64 import b64encode
from collections.abc import Sequence
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from alexnet_cupy.figures.batch import draw_batch
from alexnet_cupy.figures.comparison import draw_panel, mark_of
from alexnet_cupy.figures.maps import draw_journey
from alexnet_cupy.figures.mistakes import MAX_MATRIX
from alexnet_cupy.figures.saving import write_picture
from alexnet_cupy.figures.units import draw_units
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.files.text import printable
from alexnet_cupy.pipelines.jobs.compare import table
from alexnet_cupy.pipelines.jobs.report.chapters import Chapter
from alexnet_cupy.pipelines.jobs.report.settings import compare_settings

PHOTO_PIXELS = 256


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
