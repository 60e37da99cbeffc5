"""A folder per class, under `train` and `val` or on their own. The other folder layouts build on this."""

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.label_file import find_val_labels, label_images
from alexnet_cupy.pipelines.sources.nearby import Nearby, is_devkit
from alexnet_cupy.pipelines.sources.source import SPLIT_NAMES, Hints, Sample, Source, in_class_order
from alexnet_cupy.pipelines.sources.tree import Folder


def read(root: Folder, hints: Hints) -> Source | None:
    train, val, test = (split_folder(root, split) for split in SPLIT_NAMES)
    if not train or not (train.folders or val or test):  # "train" alone may be a class, beside "bus"
        return None
    return read_splits("class folders", train, val or test, test if val else None, hints)


def read_bare(root: Folder) -> Source:
    for folder in root.folders:
        if inner := folder.folder(rf"{SPLIT_NAMES['train']}|ILSVRC.*"):
            raise AlexNetError(f"{folder} is not a class: it holds {inner.name}. Give that folder instead.")
    if not root.folder(SPLIT_NAMES["train"]) and (val := root.folder(SPLIT_NAMES["val"])):
        raise AlexNetError(f"{root} holds {val.name} but no train folder. Put the training images beside it.")
    return _read_train("class folders with no split", root)


def split_folder(root: Folder, split: str) -> Folder | None:
    folder = root.folder(SPLIT_NAMES[split])
    return folder and unwrapped(folder, split)


def unwrapped(folder: Folder, split: str) -> Folder:
    """Archives are often unpacked into a folder of their own name, giving `train/train/`."""
    inner = folder.folder(rf"{SPLIT_NAMES[split]}|ILSVRC.*")
    return unwrapped(inner, split) if inner and len(folder.folders) == 1 else folder


def read_splits(layout: str, train: Folder, val: Folder | None, test: Folder | None, hints: Hints) -> Source:
    source = _read_train(layout, train)
    if val and hints.wants_val:
        source.splits["val"] = _read_val(val, source, hints)
    if test and set(source.classes) & {folder.name for folder in test.folders}:
        source.splits["test"] = by_name(_in_class_folders(test))
    elif test:
        source.remarks.append(f"Left out {test}, which has no labels.")
    return source


def by_name(samples: list[Sample]) -> list[Sample]:
    """The same order whether the images were held flat or sorted into classes."""
    return sorted(samples, key=lambda sample: (sample.file.name, sample.file.folder))


def _read_train(layout: str, train: Folder) -> Source:
    source = Source(layout, {"train": _in_class_folders(train)})
    loose = len(train.images())
    if not source.classes:
        holds = f"{loose:,} images but no class folders" if loose else "no images"
        raise AlexNetError(f"{train} holds {holds}. Put each class's images in a folder of its own.")
    if loose:
        source.remarks.append(f"Left out {loose:,} image(s) in {train} that are in no class folder.")
    return source


def _in_class_folders(split: Folder) -> list[Sample]:
    folders = {folder.name: folder for folder in split.folders if not is_devkit(folder)}
    return [
        sample
        for key in in_class_order(folders)
        for sample in by_name([Sample(file, key) for file in folders[key].all_images()])
    ]


def _read_val(val: Folder, source: Source, hints: Hints) -> list[Sample]:
    """Images in a training class's folder have that class, unless the user names a label file."""
    classes = set() if hints.labels else set(source.classes)
    in_folders = _in_class_folders(val)
    samples = [sample for sample in in_folders if sample.key in classes]
    strangers = [sample for sample in in_folders if sample.key not in classes]
    unlabelled: list[File] = sorted([*val.images(), *(sample.file for sample in strangers)], key=str)
    if not samples and not unlabelled:
        raise AlexNetError(f"{val} holds no images. Fill it, or validate with --val-fraction 0.1.")
    if unlabelled:
        nearby = Nearby([*hints.nearby.folders, val])
        if file := hints.labels or find_val_labels(nearby, unlabelled):
            samples += label_images(unlabelled, file, source.classes, nearby)
            source.labelled_by = file
        elif len(strangers) == len(unlabelled) and {sample.key for sample in strangers} != {"images"}:
            samples += strangers  # to be refused, as classes that training lacks
        else:
            raise AlexNetError(
                f"{len(unlabelled):,} image(s) in {val} have no labels. Put the devkit or a label file "
                "beside the folder, name one with --labels, or validate with --val-fraction 0.1 instead."
            )
    return by_name(samples)
