"""Tiny ImageNet: `train/<wnid>/images/`, and `val/images/` with `val/val_annotations.txt`."""

from alexnet_cupy.pipelines.sources.folders.layouts import read_known
from alexnet_cupy.pipelines.sources.source import Hints, Source
from alexnet_cupy.pipelines.sources.tree import Folder


def read(root: Folder, hints: Hints) -> Source | None:
    train, val = root.folder("train"), root.folder("val")
    if not (train and val and val.files_named(r"val_annotations\.txt")):
        return None
    return read_known("Tiny ImageNet", train, val, hints)
