"""Which folders are splits. `seg_train` is one beside `seg_test`, but `bullet_train` beside `test_tube` is a class."""

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.folders.classes import has_pictures, is_flat, way_in, with_pictures
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, SplitName, is_annotations, split_name
from alexnet_cupy.pipelines.sources.tree import Folder


def split_folders(root: Folder) -> dict[str, Folder]:
    """By split. Nothing, unless there is one for training."""
    named = {f: name for f in root.folders if (name := split_name(f.name)) and not is_annotations(f.name)}
    rivals = {split: _candidates(root, split, named) for split in SPLIT_NAMES}
    if len(own := rivals["train"]) > 1 and not all(map(is_flat, own)):
        raise AlexNetError(
            f"{own[0]} and {own[1].name} might each be the training split. Rename the one that is to 'train'."
        )
    found = {split: own[0] for split, own in rivals.items() if len(own) == 1}
    if not (train := found.get("train")):
        return {} if rivals["train"] else _with_unnamed_training(root, named)
    if is_flat(train) or not train.folders:
        is_among_classes = named[train].rest and any(f not in named and is_flat(f) for f in with_pictures(root))
        if len(found) == 1 or is_among_classes:  # as "train" beside "bus"
            return {}
    return found


def _candidates(root: Folder, split: str, named: dict[Folder, SplitName]) -> list[Folder]:
    if exact := root.folder(SPLIT_NAMES[split]):
        return [exact]
    own = [folder for folder, name in named.items() if name.split == split and _is_split(folder, named, root)]
    own = [folder for folder in own if not folder.is_archive] or own
    return [folder for folder in own if has_pictures(folder)] if len(own) > 1 else own


def _with_unnamed_training(root: Folder, named: dict[Folder, SplitName]) -> dict[str, Folder]:
    """As in `rps` beside `rps-test-set`, if they have the same classes."""
    held_out = {name.split: folder for folder, name in named.items() if name.split in ("val", "test")}
    rest = [folder for folder in with_pictures(root) if folder not in held_out.values()] if held_out else []
    if len(rest) == 1 and all(len(_inner_names(rest[0]) & _inner_names(f)) > 1 for f in held_out.values()):
        return {"train": rest[0]} | held_out
    return {}


def exact_folder(root: Folder, split: str) -> Folder | None:
    folder = root.folder(SPLIT_NAMES[split])
    return folder and unwrapped(folder, split)


def unwrapped(folder: Folder, split: str) -> Folder:
    """Archives are often unpacked into a folder of their own name, giving `train/train/`."""
    inner = folder.folder(rf"{SPLIT_NAMES[split]}|ILSVRC.*")
    return unwrapped(inner, split) if inner and len(folder.folders) == 1 else folder


def _is_split(folder: Folder, named: dict[Folder, SplitName], root: Folder) -> bool:
    """Its name says nothing else; or another split has the same other words, or the same classes."""
    split, rest = named[folder]
    others = [other for other, name in named.items() if name.split != split]
    if not rest or any(named[other].rest == rest for other in others):
        return True
    if not others or folder.is_archive:  # listing one may take long
        return False
    own = _inner_names(folder)
    alike = [other for other in root.folders if not other.is_archive and own & _inner_names(other)]
    return any(other in others for other in alike) and all(other in named for other in alike)


def _inner_names(folder: Folder) -> set[str]:
    return {inner.name for inner in way_in(folder)[-1].folders}
