"""The official ILSVRC-2012 and ILSVRC-2010 archives, whole, half-unpacked or unpacked."""

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.folders.layouts import read_known
from alexnet_cupy.pipelines.sources.folders.splits import exact_folder, unwrapped
from alexnet_cupy.pipelines.sources.label_list import find_val_labels
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES
from alexnet_cupy.pipelines.sources.source import Hints, Sample, Source, by_name
from alexnet_cupy.pipelines.sources.tables.labeller import label_images
from alexnet_cupy.pipelines.sources.tree import Folder


def read(root: Folder, hints: Hints) -> Source | None:
    for edition in ("ILSVRC2012", "ILSVRC2010"):
        train, val = _official(root, edition, "train"), _official(root, edition, "val")
        if train or val:
            break
    else:
        return None

    if not (train := train or exact_folder(root, "train")):
        raise AlexNetError(f"{root} has {edition}'s validation images but no training archive. Put it there.")
    if not (val and (hints.labels or find_val_labels(hints.nearby, val.images()))):
        val = exact_folder(root, "val") or val  # it may have been sorted into classes, and need no labels
    if not val and hints.wants_val:
        raise AlexNetError(
            f"{root} has {edition}'s training images but no validation archive. "
            "Put it there, or validate with --val-fraction 0.04."
        )
    source = read_known(f"the official {edition} archives", train, val, hints)
    if edition == "ILSVRC2010":
        _add_test_split(root, source, hints)
        _apply_patch(root, source)
    return source


def _official(root: Folder, edition: str, split: str) -> Folder | None:
    # Unpacking scripts begin by moving each archive into train/ or val/.
    for place in (root, root.folder(SPLIT_NAMES[split])):
        if place and (folder := place.folder(f"{edition}_(img|images)_{split}")):
            return unwrapped(folder, split)
    return None


def _add_test_split(root: Folder, source: Source, hints: Hints) -> None:
    if not (test := _official(root, "ILSVRC2010", "test") or exact_folder(root, "test")):
        return
    if labels := hints.nearby.file(r"ILSVRC2010_test_ground_truth\.txt"):
        images = list(test.all_images())
        source.splits["test"] = by_name(label_images(images, labels, source.classes, hints.nearby))
    else:
        source.explained.add(test.path)
        source.remarks.append(f"Left out {test}: ILSVRC2010_test_ground_truth.txt is not beside it.")


def _apply_patch(root: Folder, source: Source) -> None:
    """Some of 2010's images are blanks, and the real ones came later in an archive of their own."""
    if not (patch := root.folder("patch[-_]images")):
        return
    better = {file.name: file for file in patch.all_images()}
    for samples in source.splits.values():
        for i, (file, key) in enumerate(samples):
            if file.name in better:
                samples[i] = Sample(better[file.name], key)
    source.remarks.append(f"Images in {patch} replace those of the same name.")
