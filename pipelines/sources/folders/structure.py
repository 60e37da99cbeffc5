"""Folders that would be taken for classes, but are only how a data set is laid out."""

from collections.abc import Iterator

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.text import some
from alexnet_cupy.pipelines.sources.folders.classes import are_masks_of, has_pictures, is_flat, way_in, with_pictures
from alexnet_cupy.pipelines.sources.names import (
    SPLIT_NAMES,
    is_annotations,
    is_container,
    is_unlikely_class,
    plain_split,
    split_name,
)
from alexnet_cupy.pipelines.sources.tree import Folder

WAY_OUT = "Put each class's images in a folder of its own, or give --labels a table of file names and classes."


def may_be_structure(parent: Folder) -> bool:
    """If so, a table that labels the images is believed before the folders."""
    names = [folder.name for folder in with_pictures(parent)]
    is_odd = any(is_unlikely_class(name) or plain_split(name) for name in names)
    return len(names) < 2 or is_odd or is_flat(parent) or why_not_classes(parent) is not None


def why_not_classes(parent: Folder) -> AlexNetError | None:
    folders = with_pictures(parent)
    if not folders:
        loose = len(parent.images())
        holds = f"{loose:,} images but no class folders" if loose else "no images"
        return AlexNetError(f"{parent} holds {holds}. {WAY_OUT}")
    unlikely = [folder for folder in folders if is_unlikely_class(folder.name)]
    annotations = [folder for folder in folders if is_annotations(folder.name)]
    deep = next((folder for folder in unlikely if _holds_only_folders(folder)), None)
    has_masks = any(are_masks_of(masks, folder) for masks in annotations for folder in folders)
    has_nothing_else = all(f in unlikely or f in annotations or plain_split(f.name) for f in folders)
    if not (deep or has_masks or (unlikely and has_nothing_else)):
        return None
    way_out = f"If {deep} holds the classes, give that folder instead." if deep else WAY_OUT
    names = some(folder.name for folder in folders)
    return AlexNetError(f"The folders in {parent} ({names}) are a data set's parts, not classes. {way_out}")


def require_no_splits_inside(parent: Folder) -> None:
    for place in (place for folder in parent.folders for place in way_in(folder)):
        if inner := place.folder(rf"{SPLIT_NAMES['train']}|ILSVRC.*") or _split_pair(place):
            raise AlexNetError(
                f"{place} is not a class: it holds {inner.name}. Give that folder instead; or if it is one, "
                f"put the splits outside the classes, as in {inner.name}/{place.name}."
            )


def require_no_held_out_split(parent: Folder) -> None:
    """Of a folder in which no training split was found."""
    names, val = {folder.name for folder in parent.folders}, parent.folder(SPLIT_NAMES["val"])
    for folder in parent.folders:
        repeats_classes = split_name(folder.name) and any(
            f.name in names and f.name != folder.name for f in folder.folders
        )
        if repeats_classes or (folder is val and not parent.folder("invalid|not.?valid")):
            raise AlexNetError(
                f"{parent} holds {folder.name} but no train folder. Put the training images in one, "
                f"give {folder} itself, or if that is a class, rename it."
            )


def doubts(parent: Folder) -> Iterator[str]:
    folders = with_pictures(parent)
    if deep := [folder for folder in folders if _holds_only_folders(folder)]:
        inner = some(folder.name for folder in with_pictures(deep[0]))
        yield (
            f"{len(deep):,} of {len(folders):,} classes hold only further folders, as {deep[0]} does ({inner}). "
            "If those are the classes, move them side by side, or name each image's class with --labels."
        )
    for folder in folders:
        is_split = plain_split(folder.name) not in (None, "train") and folder.name.lower() != "valid"
        if is_split or is_unlikely_class(folder.name):
            yield f"{folder} is taken for a class. If it is not one, move it away."
    if train := _split_pair(parent):
        yield f"{train} and its like are taken for classes. If they are splits, arrange them as train/CLASS."
    for folder in folders:
        stems = {image.stem for image in folder.images()}
        if mask := min((stem for stem in stems if stem.endswith("_mask") and stem[:-5] in stems), default=None):
            yield f"Files such as {mask} in {folder} are taken for photos. If they are masks, move them away."
            break


def doubts_of_a_lone_split(root: Folder, train: Folder) -> Iterator[str]:
    if alike := [f.name for f in root.folders if not (f.is_archive or split_name(f.name)) and has_pictures(f)]:
        yield f"{train} is taken for the training split, not for a class like {some(alike)}. If it is one, rename it."


def _holds_only_folders(folder: Folder) -> bool:
    """Tiny ImageNet's `n01443537/images/` is not such a case."""
    inner = [f for f in with_pictures(folder) if not is_annotations(f.name)]
    is_wrapped = len(inner) == 1 and (is_container(inner[0].name) or inner[0].name == folder.name)
    return not folder.images() and not (is_wrapped and way_in(inner[0])[-1].images())


def _split_pair(folder: Folder) -> Folder | None:
    """Such as `seg_train`, if `seg_test` is there too."""
    named = {inner: name for inner in folder.folders if (name := split_name(inner.name))}
    held_out = {name.rest for name in named.values() if name.split != "train"}
    return next((inner for inner, name in named.items() if name.split == "train" and name.rest in held_out), None)
