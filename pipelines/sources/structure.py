"""Folders that would be taken for classes, but are only how a data set is laid out."""

from collections.abc import Iterator

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.text import some
from alexnet_cupy.pipelines.sources.class_folders import is_flat, way_in, with_pictures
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
    is_odd = any(is_unlikely_class(name) or is_annotations(name) or plain_split(name) for name in names)
    return len(names) < 2 or is_odd or is_flat(parent)


def require_classes(parent: Folder) -> None:
    folders = with_pictures(parent)
    if not folders:
        loose = len(parent.images())
        holds = f"{loose:,} images but no class folders" if loose else "no images"
        raise AlexNetError(f"{parent} holds {holds}. {WAY_OUT}")
    containers = [folder for folder in folders if is_container(folder.name) and folder.name.lower() != "train"]
    unlikely = [folder for folder in folders if is_unlikely_class(folder.name)]
    annotations = [folder for folder in folders if is_annotations(folder.name)]
    deep = next((folder for folder in unlikely if _holds_only_folders(folder)), None)
    has_nothing_else = all(f in unlikely or f in annotations or plain_split(f.name) for f in folders)
    if deep or (containers and annotations) or (unlikely and has_nothing_else):
        way_out = f"If {deep} holds the classes, give that folder instead." if deep else WAY_OUT
        names = some(folder.name for folder in folders)
        raise AlexNetError(f"The folders in {parent} ({names}) are a data set's parts, not classes. {way_out}")


def require_no_splits(root: Folder) -> None:
    """Of a folder in which no training split was found."""
    names = {folder.name for folder in root.folders}
    for folder in root.folders:
        if inner := folder.folder(rf"{SPLIT_NAMES['train']}|ILSVRC.*") or _split_pair(folder):
            raise AlexNetError(f"{folder} is not a class: it holds {inner.name}. Give that folder instead.")
        is_val = folder is root.folder(SPLIT_NAMES["val"]) and not root.folder("invalid|not.?valid")
        repeats_classes = split_name(folder.name) and any(f.name in names - {folder.name} for f in folder.folders)
        if is_val or repeats_classes:
            raise AlexNetError(f"{root} holds {folder.name} but no train folder. Put the training images in one.")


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
