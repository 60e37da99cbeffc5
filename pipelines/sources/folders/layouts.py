"""Images in folders, split or not, whose classes are those folders' names or stand in a table."""

from alexnet_cupy.pipelines.sources.folders import structure
from alexnet_cupy.pipelines.sources.folders.classes import way_in
from alexnet_cupy.pipelines.sources.folders.held_out import read_held_out
from alexnet_cupy.pipelines.sources.folders.reading import Reading
from alexnet_cupy.pipelines.sources.folders.splits import split_folders
from alexnet_cupy.pipelines.sources.folders.training import CLASS_FOLDERS, read_training
from alexnet_cupy.pipelines.sources.source import Hints, Source
from alexnet_cupy.pipelines.sources.tree import Folder


def read(root: Folder, hints: Hints) -> Source | None:
    if not (folders := split_folders(root)):
        return None
    source = _read(Reading(CLASS_FOLDERS, folders, hints, seeks_tables=True))
    if len(folders) == 1:
        source.warnings += structure.doubts_of_a_lone_split(root, folders["train"])
    return source


def read_unsplit(root: Folder, hints: Hints) -> Source:
    way = way_in(root)
    for folder in way[-1:] if hints.only_to_score else way:
        structure.require_no_held_out_split(folder)
    structure.require_no_splits_inside(way[-1])
    source = _read(Reading(CLASS_FOLDERS, {"train": root}, hints, seeks_tables=True))
    if len(source.splits) == 1:
        source.layout, source.is_split = f"{source.layout} with no split", False
    return source


def read_known(layout: str, train: Folder, val: Folder | None, hints: Hints) -> Source:
    """A layout whose label files are known by name."""
    return _read(Reading(layout, {"train": train} | ({"val": val} if val else {}), hints, seeks_tables=False))


def _read(reading: Reading) -> Source:
    """The test images stand in for validation ones where there are none."""
    splits, folders, wants_val = reading.source.splits, reading.folders, reading.hints.wants_val
    read_training(reading)
    if "val" in folders and wants_val:
        read_held_out(reading, "val", as_split="val")
    if "test" in folders and ("val" in folders or wants_val):
        read_held_out(reading, "test", as_split="val" if wants_val and "val" not in splits else "test")
    if "test" in splits and wants_val and "val" not in splits:
        splits["val"] = splits.pop("test")
    return reading.source
