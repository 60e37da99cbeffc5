"""The report's look inside one run: its filters, and with its photos the views of `show`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from alexnet_cupy.checkpoint.filter_history import read_history
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.figures.batch import Augmented
from alexnet_cupy.figures.filters import colour_shares, draw_filters
from alexnet_cupy.figures.focus import Look
from alexnet_cupy.figures.maps import Journey
from alexnet_cupy.figures.mistakes import Mistakes
from alexnet_cupy.figures.units import Favourites
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.pipelines.jobs.data import Images, batches_to_score
from alexnet_cupy.pipelines.jobs.show.batch import first_photos
from alexnet_cupy.pipelines.jobs.show.focus import look_at
from alexnet_cupy.pipelines.jobs.show.maps import follow
from alexnet_cupy.pipelines.jobs.show.mistakes import find_mistakes
from alexnet_cupy.pipelines.jobs.show.units import Leaderboard, choose_units, find_favourites
from alexnet_cupy.pipelines.prepared.split import Split
from alexnet_cupy.progress import ShowProgress

MAX_SEARCHED = 2000
"""Training photos, evenly spaced, for the units' patches. `show units` searches them all."""
SNAPSHOTS, LOOKS = 6, 8


class Filters(NamedTuple):
    epoch: int | None
    picture: Image.Image
    colour_shares: list[float]


@dataclass(frozen=True)
class Views:
    mistakes: Mistakes
    seen: int
    """The validation photos that are left out, since the net has learnt from them."""
    batch: Sequence[Augmented]
    journey: Journey
    favourites: Sequence[Favourites]
    looks: Sequence[Look]


def first_filters(file: WeightsFile, epoch: int | None = None, width: int = 1200) -> Filters | None:
    if (first := file.model.layers[0]).type != "conv":
        return None
    shares = colour_shares(file.weights[first.name]["weight"], file.model.columns)
    return Filters(epoch, draw_filters(file, first.name, width), shares)


def filters_over_time(run: Path, header: WeightsFile) -> list[Filters]:
    """At ever longer intervals, since most happens early."""
    if len(history := read_history(run, header)) < 2:
        return []
    epochs, name = list(history), getattr(header.model.layers[0], "name", "")
    places = np.arange(count := min(SNAPSHOTS, len(epochs)))
    places = np.maximum(places, np.geomspace(1, len(epochs), count).round().astype(int) - 1)
    files = {epochs[own]: replace(header, weights={name: {"weight": history[epochs[own]]}}) for own in places}
    return [filters for epoch, file in files.items() if (filters := first_filters(file, epoch, 600))]


def look_inside(
    probe: Probe, file: WeightsFile, training: Split, validation: Images, show_progress: ShowProgress
) -> Views:
    mistakes = find_mistakes(probe, scored := batches_to_score(validation, "val", probe, show_progress))
    stages = dict.fromkeys([*probe.convolutions[:2], *probe.convolutions[-1:]])
    boards = [Leaderboard(stage, choose_units(stage, all_up_to=48)) for stage in stages]
    favourites = find_favourites(probe, training, boards, show_progress, ceil_div(len(training), MAX_SEARCHED))
    rows = _of_several_classes(validation, scored.rows)
    looks = [
        look_at(probe, validation.paths[row], Image.fromarray(validation.image(row)), stage, None)
        for stage in probe.convolutions[-1:]
        for row in rows
    ]
    journey = follow(probe, validation.names[rows[0]], validation.image(rows[0]))
    batch = first_photos(file.model, file.settings, training) if file.settings else []
    return Views(mistakes, scored.seen, batch, journey, favourites, looks)


def _of_several_classes(split: Images, rows: list[int]) -> list[int]:
    by_class, count = np.argsort(split.labels[rows], kind="stable"), min(LOOKS, len(rows))
    return [rows[by_class[place * len(rows) // count]] for place in range(count)]
