"""Writes the report's HTML page from the templates. Every picture is embedded, and every name is escaped."""

import shlex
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

from alexnet_cupy.checkpoint.state import file_name
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.figures.curves import draw_panel, run_marker
from alexnet_cupy.figures.drawing import write_picture
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.pipelines.jobs.compare import about_errors, about_known_run, error_table
from alexnet_cupy.pipelines.views.mistakes import MAX_MATRIX, Mistakes
from alexnet_cupy.pipelines.views.report import Chapter
from alexnet_cupy.pipelines.views.settings import compare_settings
from alexnet_cupy.text import printable, some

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
        quote=shlex.quote,
    )
    runs = [chapter.run for chapter in chapters]
    known_run = about_known_run(runs)
    page = templates.get_template("page.html").render(
        version=version("alexnet-cupy"),
        chapters=chapters,
        runs=runs,
        verdict=_verdict(chapters),
        known_run=known_run,
        about_errors=about_errors(runs),
        results=error_table(runs),
        settings=compare_settings(runs),
        class_tables=_class_tables(chapters),
        max_matrix=MAX_MATRIX,
        draw_panel=partial(draw_panel, [run.curve for run in runs], bool(known_run)),
        run_marker=run_marker,
    )
    with replacing(path) as stream:
        stream.write(page.encode())


def _data_url(picture: Any, kind: str, **options: Any) -> str:
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture).resize((PHOTO_PIXELS, PHOTO_PIXELS), Image.Resampling.LANCZOS)
    write_picture(picture, stream := BytesIO(), f".{kind}", **options)
    return f"data:image/{kind};base64,{b64encode(stream.getvalue()).decode()}"


def _verdict(chapters: Sequence[Chapter]) -> str:
    """Says which run is best: by the mean error per class if all have one, since their classes are then uneven."""
    results = {chapter.run.name: best for chapter in chapters if (best := chapter.run.best)}
    if not results:
        return "No epoch has finished yet, so there is no error to report."
    by_class = all(best.val_mean_class_error is not None for best in results.values())
    what, field = ("mean error per class", "val_mean_class_error") if by_class else ("top-1 error", "val_top1_error")
    (lowest, name), *others = sorted((getattr(best, field), name) for name, best in results.items())
    if not others:
        return f"The {what} of {name} is {lowest:.1%}, on photos that it has not learnt from."
    figures = f"{what} is {lowest:.1%}, against {some(f'{error:.1%} for {other}' for error, other in others)}."
    if any(chapter.run.set_name for chapter in chapters):
        return f"These runs learnt from different data, so their errors may not compare. For {name} the {figures}"
    if f"{lowest:.1%}" == f"{(second := others[0][0]):.1%}":
        return f"No run is best. For {name} the {figures}"
    photos = min((chapter.mistakes.images for chapter in chapters if chapter.mistakes), default=0)
    is_close = photos and second - lowest < 2 * ((lowest * (1 - lowest) + second * (1 - second)) / photos) ** 0.5
    doubt = f" With {photos:,} validation photos, so small a lead may be chance." if is_close else ""
    is_mixed = len({type(best) for best in results.values()}) > 1
    mixed = " An adapted run's error is by cross-validation, so it is not on quite the same photos." * is_mixed
    return f"The {'best' if others[1:] else 'better'} run is {name}: its {figures}{doubt}{mixed}"


def _method(file: WeightsFile) -> str:
    """Says what was done, to follow "This is"."""
    if made := file.adaptation:
        return (
            f"{file.model.name} from {file_name(made.origin)}, adapted: only a new last layer was fitted, "
            f"to {made.train_images:,} photos in {len(file.classes):,} classes. The others were not trained here."
        )
    if not (run := file.settings):
        return f"{file.model.name}, from weights that do not record their training."
    flags = ", ".join([*["from random weights"] * (not run.init), *run.departures])
    photos = f"{run.train_images:,} photos in {len(file.classes):,} classes"
    epochs, in_vain = len(file.run_state.history), file.run_state.history and file.run_state.best_step == 0
    outcome = " No epoch beat the net that it began with, so that net is the one reported." if in_vain else ""
    return f"{file.model.name} ({flags}), trained for {epochs} of {run.epochs} epochs on {photos}.{outcome}"


def _class_tables(chapters: Sequence[Chapter]) -> list[tuple[list[str], list[ClassRow]]]:
    """Returns some runs' names and their rows, for each set of classes."""
    groups: dict[tuple[str, ...], dict[str, Mistakes]] = {}
    for chapter in chapters:
        if mistakes := chapter.mistakes:
            groups.setdefault(tuple(mistakes.names[: mistakes.classes]), {})[chapter.run.name] = mistakes
    return [(list(group), _class_rows(list(group.values()))) for group in groups.values()]


def _class_rows(runs: Sequence[Mistakes]) -> list[ClassRow]:
    rows = []
    for label, by_run in enumerate(zip(*(mistakes.class_errors() for mistakes in runs), strict=True)):
        photos, errors = [count for count, _ in by_run], [error if count else None for count, error in by_run]
        if any(photos):  # the runs' counts differ if they have learnt from different photos
            counts = " to ".join(f"{count:,}" for count in sorted({min(photos), max(photos)}))
            rows.append((runs[0].names[label], counts, errors))
    return sorted(rows, key=lambda row: -fmean(error for error in row[2] if error is not None))
