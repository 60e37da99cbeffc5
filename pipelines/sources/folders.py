"""Reads each image's split and class from the folders that hold it. Masks and duplicate folders are left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import islice

from alexnet_cupy.errors import LayoutError
from alexnet_cupy.pipelines.sources import names
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, folded, is_annotations, is_container, split_name
from alexnet_cupy.pipelines.sources.stores import PACKED, File
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable, Row
from alexnet_cupy.pipelines.sources.tree import Folder
from alexnet_cupy.text import some

MASK = re.compile(r"(?i:[ _.-](masks?|seg(mented|mentation)?|gt|labels?|trimap)([ _.-]?\d+)?$|^mask[ _.-])|Mask$")
_PHOTO = re.compile(r"[ _.-](image|img|photo|rgb|sat)$|^(image|img)[ _.-]", re.IGNORECASE)
UNLABELLED = re.compile(r"NaN|nan|(?i:n[_-]a|_?(unlabell?ed|no.?label)(.(images?|data|photos))?|predictions|inference)")
_COPY_MARK = re.compile(r"^copy of |([ _-]+(copy|backup|old)( ?\d+)?|\s*\(\d+\))+$")


def read_folders(layout: str, splits: dict[str, Folder], flags: Flags, top: Folder | None = None) -> ImageTable:
    """Returns a row for each photo. A photo that is in `top` but in none of the `splits` gets no split."""
    table, class_at, known = ImageTable(layout), dict[str, str](), set[str]()
    split_at = {folder.path: split for split, folder in splits.items()}
    replaced = splits.pop("val", None) if flags.val_fraction else None
    for split, folder in splits.items():
        table.chains[split] = _through_wrappers(folder, known)
        classes = table.chains[split][-1:]
        for _ in range(flags.class_depth or 1):
            classes = [inner for parent in classes for inner in with_photos(parent)]
        classes = [f for f in classes if flags.class_depth or not names.is_unlikely_class(f.name)]
        class_at |= {f.path: f.name for f in classes}
        if split == "train":
            known = {folded(f.name) for f in classes}
            table.ambiguity = None if flags.class_depth else _ambiguity(table.chains[split][-1], classes)

    above_classes = {folder.path for chain in table.chains.values() for folder in chain}
    left_out = defaultdict[str, list[str]](list)
    stack: list[tuple[Folder, str | None, str | None]]
    stack = [(folder, None, None) for folder in ([top] if top else splits.values())]
    while stack:
        folder, in_split, label = stack.pop()
        in_split, label = split_at.get(folder.path, in_split), class_at.get(folder.path, label)
        is_to_predict = not in_split and (named := split_name(folder.name)) and named.split == "unlabelled"
        is_class = flags.class_depth and label == folder.name and "label" not in label.lower()
        if folder.path in above_classes:
            label = None
        elif (is_to_predict or UNLABELLED.fullmatch(folder.name)) and not is_class:
            label = ""
        masks = _masks_among(photos := photos_in(folder))
        table.rows += [Row(image, in_split, label) for image in photos if image not in masks]
        table.unused += map(str, folder.files_named(PACKED))
        not_photos = _not_photos(folder, is_in_class=bool(label))
        for entry, what in (dict.fromkeys(masks, "masks") | not_photos).items():
            left_out[what].append(str(entry))
        for inner in (f for f in folder.folders[::-1] if f not in not_photos and not is_devkit(f)):
            is_needed = inner.path in class_at or any(f"{path}/".startswith(f"{inner.path}/") for path in above_classes)
            if inner is not replaced and (is_needed or (not inner.is_archive and _has_photos(inner))):
                stack.append((inner, in_split, label))
            elif inner.is_archive or not inner.is_ours:
                table.unused.append(inner.path)
    table.remarks += [f"Left out as {what}: {some(sorted(paths), 3)}." for what, paths in left_out.items()]
    return table


def split_folders(root: Folder, flags: Flags) -> dict[str, Folder]:
    """Returns the subfolders that are splits, if any. Beside validation or test images, the rest is for training."""
    named = {f: name for f in root.folders if (name := split_name(f.name)) and not is_annotations(f.name)}
    if flags.class_depth:  # then a folder with nothing but photos in it is a class
        named = {f: name for f, name in named.items() if with_photos(f) or any(map(with_photos, named))}
    if root.folder("invalid|not.?valid"):
        named = {f: name for f, name in named.items() if f.name.lower() != "valid"}

    def is_split(folder: Folder) -> bool:
        """True if the name says nothing else, or another split has its other words, or only splits have its classes."""
        split, rest = named[folder]
        if not rest or any(name.rest == rest and name.split != split for name in named.values()):
            return True
        classes = set() if folder.is_archive else _class_names(folder)  # listing an archive may take long
        alike = [
            f for f in root.folders if classes and not f.is_archive and f is not folder and classes & _class_names(f)
        ]
        if len(alike) == 1 and split != "train" and len(classes & _class_names(alike[0])) > 1:  # rps-test-set and rps
            return True
        return all(f in named for f in alike) and any(named[f].split != split for f in alike)

    found: dict[str, Folder] = {}
    for split, pattern in SPLIT_NAMES.items():
        exact = [f for f in named if re.fullmatch(pattern, f.name, re.IGNORECASE)]
        matches = exact[:1] or [f for f, name in named.items() if name.split == split and is_split(f)]
        matches = [f for f in matches if not f.is_archive] or matches
        matches = [f for f in matches if _has_photos(f) and f not in _not_photos(root)] if len(matches) > 1 else matches
        if len(matches) > 1 and not all(map(_is_flat, matches)):
            raise LayoutError(f"{matches[0]} and {matches[1].name} might each be the split '{split}'.")
        if len(matches) == 1:
            found[split] = matches[0]

    if not (train := found.get("train")):
        plain = [f for split, f in found.items() if re.match(SPLIT_NAMES[split], f.name.lower()) and not named[f].rest]
        found = {split: f for split, f in found.items() if f in plain or not _is_flat(f)}  # `dev` may be a class
        rest = root.without(found.values())
        return {"train": rest} | found if found and _has_photos(rest) else {}
    others = with_photos(root.without([f for f in root.folders if f in named or f.is_archive]))
    if _is_flat(train) or not train.folders:  # it may be a class, as beside "bus"
        return {} if len(found) == 1 or (named[train].rest and any(map(_is_flat, others))) else found
    others = [f for f in others if not UNLABELLED.fullmatch(f.name)] if len(found) == 1 else []
    if others and not (flags.labels or flags.class_depth):
        raise LayoutError(f"{train} may be the training split, or a class like {some(f.name for f in others)}.")
    return {} if others and flags.class_depth else found


def with_photos(folder: Folder) -> list[Folder]:
    """Returns the subfolders that hold photos."""
    not_photos = _not_photos(folder)
    return [f for f in folder.folders if f not in not_photos and not is_devkit(f) and _has_photos(f)]


def is_devkit(folder: Folder) -> bool:
    return "devkit" in folder.name.lower()


def photos_in(folder: Folder) -> list[File]:
    return [] if folder.is_ours else folder.images  # a run's plots are not photos


def _all_photos(folder: Folder) -> Iterator[File]:
    return (photo for inner in folder.walk() for photo in photos_in(inner))


def _has_photos(folder: Folder) -> bool:
    return any(_all_photos(folder))


def _is_flat(folder: Folder) -> bool:
    """True if at least half of the folder's photos lie directly in it."""
    return bool(loose := len(photos_in(folder))) and not any(islice(_all_photos(folder), 2 * loose, None))


def _through_wrappers(folder: Folder, classes: Collection[str] = ()) -> list[Folder]:
    """Returns the chain from `folder`, through folders that only wrap another, to the parent of the classes."""
    chain = [folder]
    while len(inner := with_photos(folder) or [f for f in folder.folders if not is_devkit(f)]) == 1:
        [only] = inner
        is_wrapper = is_container(only.name) or only.name == folder.name or only.name.startswith("ILSVRC")
        is_class = len(with_photos(only)) < 2 and (_is_flat(folder) or (_is_flat(only) and not is_wrapper))
        if is_class or folded(only.name) in classes or only.is_ours:
            break
        folder = only
        chain.append(folder)
    return chain


def _class_names(folder: Folder) -> set[str]:
    return {inner.name for inner in _through_wrappers(folder)[-1].folders}


def _ambiguity(parent: Folder, classes: list[Folder]) -> str | None:
    """Returns why these folders may not be the classes, or None if they plainly are."""
    for place in (parent, *(inner for f in classes for inner in _through_wrappers(f))):
        named = {f: name for f in place.folders if (name := split_name(f.name))}
        held_out = {name.rest for name in named.values() if name.split in ("val", "test")}
        for folder, (split, rest) in named.items():
            if split == "train" and (rest in held_out or (place is not parent and not rest)):
                return f"{place} holds {folder.name}, which looks like a split."
    sizes, deep = Counter[Folder](), Counter[Folder]()
    for folder in classes:
        inner = with_photos(folder.without([f for f in folder.folders if f.is_archive or is_annotations(f.name)]))
        is_wrapped = len(inner) == 1 and (is_container(inner[0].name) or inner[0].name == folder.name)
        further = with_photos(inner[0]) if is_wrapped else inner  # Tiny ImageNet has n01443537/images/
        sizes[folder] = len(photos_in(folder)) + sum(1 for f in inner for _ in _all_photos(f))
        deep[folder] = sum(1 for f in further for _ in _all_photos(f))
    if 2 * deep.total() <= sizes.total() and 2 * sum(2 * deep[f] > sizes[f] for f in classes) <= len(classes):
        return None
    return f"The folders in {parent} hold mostly further folders, so it is not clear which are the classes."


def _not_photos(parent: Folder, is_in_class: bool = False) -> dict[Folder, str]:
    """Returns the subfolders that hold masks or duplicate another folder, each with that reason."""
    folders, why = {f.name: f for f in parent.folders if not f.is_archive}, dict[Folder, str]()
    first_called: dict[object, Folder] = {}
    for name, folder in sorted(folders.items(), key=lambda item: len(item[0])):
        kind = (split_name(name),) if is_container(name) else folded(_COPY_MARK.sub("", name.lower()))
        inner, original = {f.name for f in folder.folders}, first_called.setdefault(kind, folder)
        if len(inner) == len(folders) - 1 > 1 and inner < folders.keys():  # an archive that was packed into itself
            original = parent.without([folder])
        if (is_annotations(name) or MASK.search(name)) and _are_masks(folder, parent, is_in_class):
            why[folder] = "masks"
        elif original is not folder and _are_duplicates(folder, original):
            why[folder] = "duplicates of other folders"
    return why


def _are_masks(folder: Folder, parent: Folder, is_in_class: bool) -> bool:
    """`masks` and `labels` may be classes too. Unless they lie beside `images`, the file names must show it."""
    others = [f for f in parent.folders if not (f.is_archive or f is folder or is_annotations(f.name))]
    others, masks = list(filter(_has_photos, others)), list(folder.all_images())
    is_aside = (is_in_class and (others or parent.images)) or any(names.is_unlikely_class(f.name) for f in others)
    if is_aside and (is_annotations(folder.name) or folder.name.lower().endswith("masks")):
        return bool(masks)
    # Classes may number their files alike, so among them a name counts only if it is in just one of several.
    paired = [f for f in others if is_container(f.name) or f"{f.name}_masks" == folder.name]
    beside = paired or others * (len(others) > 1 and is_annotations(folder.name))
    beside = [] if any(MASK.search(f.name) for f in others) else beside  # as `no_mask`
    stems = Counter(image.stem for image in (*parent.images, *(image for f in beside for image in f.all_images())))
    counts = (stems[MASK.sub("", mask.stem)] for mask in masks)
    return 2 * sum(count == 1 or (count > 1 and bool(paired)) for count in counts) > len(masks)


def _masks_among(images: list[File]) -> set[File]:
    """Finds `x_mask.png` or `x_lesion_seg.png` beside `x.jpg`. A JPEG must say "mask": `mustang_gt.jpg` is a car."""
    masks = [f for f in images if MASK.search(f.stem) and (f.extension[:2] != "jp" or "mask" in f.stem.lower())]
    stems = {stem for image in images for stem in (image.stem, _PHOTO.sub("", image.stem))} if masks else set()
    masked = ((mask, MASK.sub("", mask.stem)) for mask in masks)
    return {mask for mask, stem in masked if stem in stems or re.sub(r"[_.][a-z]+$", "", stem) in stems}


def _are_duplicates(*folders: Folder) -> bool:
    """Compares every image's path and size, and the bytes of a few."""
    one, other = ({(str(file).removeprefix(f.path), file.size): file for file in f.all_images()} for f in folders)
    checked = sorted(one)[:: len(one) // 8 + 1]
    return bool(one) and one.keys() == other.keys() and all(one[key].read() == other[key].read() for key in checked)
