"""Kaggle's ImageNet: `ILSVRC/Data/CLS-LOC/`, with `LOC_val_solution.csv` beside `ILSVRC`."""

from pathlib import Path

from alexnet_cupy.pipelines.sources.folders.layouts import read_known
from alexnet_cupy.pipelines.sources.source import Hints, Source
from alexnet_cupy.pipelines.sources.tree import Folder

_STEPS = ("ILSVRC", "Data", "CLS-LOC")


def read(root: Folder, hints: Hints) -> Source | None:
    images: Folder | None = root
    for step in _STEPS:
        images = images and images.folder(step)
    if not (images and (train := images.folder("train"))):
        return None
    return read_known("Kaggle's ImageNet tree", train, images.folder("val"), hints)


def top_of_tree(path: Path) -> Path:
    """People also point at the inner folders, from where the labels are out of sight."""
    full = path.absolute()
    for depth in range(1, len(_STEPS) + 1):
        if full.parts[-depth:] == _STEPS[:depth] and full.parents[depth - 1].joinpath(*_STEPS).is_dir():
            return full.parents[depth - 1]
    return path
