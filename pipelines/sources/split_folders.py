"""Which folders are splits. `seg_train` is one beside `seg_test`, but `bullet_train` beside `test_tube` is a class."""

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.class_folders import is_flat, way_in
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, SplitName, is_annotations, split_name
from alexnet_cupy.pipelines.sources.tree import Folder


def split_folders(root: Folder) -> dict[str, Folder]:
    """By split. Nothing, unless there is one for training."""
    named = {f: name for f in root.folders if (name := split_name(f.name)) and not is_annotations(f.name)}
    found: dict[str, Folder] = {}
    for split, pattern in SPLIT_NAMES.items():
        if exact := root.folder(pattern):
            found[split] = exact
            continue
        own = [folder for folder, name in named.items() if name.split == split and _is_split(folder, named, root)]
        own = [folder for folder in own if not folder.is_archive] or own
        if len(own) == 1:
            found[split] = own[0]
        elif split == "train" and not all(map(is_flat, own)):
            raise AlexNetError(
                f"{own[0]} and {own[1].name} might each be the training split. Rename the one that is to 'train'."
            )
        elif split == "train":
            return {}
    train = found["train"]
    may_be_a_class = len(found) == 1 and (is_flat(train) or not train.folders)  # as beside "bus"
    return {} if may_be_a_class else found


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
