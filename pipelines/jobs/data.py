"""Opens what a command is given: its nets, and its images as those nets see them."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from alexnet_cupy.backends.devices import choose_test_devices
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.config import Fit
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError, UnreadableImageError
from alexnet_cupy.files.deep_samples import Span
from alexnet_cupy.files.images import MAX_FILE_BYTES
from alexnet_cupy.files.preprocessing import Pixels, Preprocessing
from alexnet_cupy.inference.classifier import Classifier, Ensemble, require_crops
from alexnet_cupy.interchange.pretrained import default_data, file_or_name, locate
from alexnet_cupy.pipelines.dataset.images import WHOLE, Images, OnError, Scoring, stop
from alexnet_cupy.pipelines.dataset.photos import Fetch, Files, PhotoFolder, Photos, is_photos, is_set
from alexnet_cupy.pipelines.dataset.split import open_split, split_names
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES
from alexnet_cupy.pipelines.sources.stores import SUFFIX, Content
from alexnet_cupy.pipelines.sources.tree import ScanCallbacks, file_at, open_folder
from alexnet_cupy.text import in_units

Net = TypeVar("Net", bound=Classifier)

MAX_UNPACKED_BYTES = 1 << 30
_NUMBER = re.compile(r"((?:(?<![^_= ])-)?\d+(?:\.\d+)?)")  # a hyphen after a word is no minus sign


def open_net(kind: type[Net], weights: Path | None, **flags: Any) -> Net:
    return _open_nets(kind, [weights], **flags)[0]


def open_ensemble(weights: Sequence[Path], crops: int, **flags: Any) -> Ensemble:
    require_crops(crops, flags["fit"])
    return Ensemble(_open_nets(Classifier, weights or [None], **flags))


def _open_nets(
    kind: type[Net], given: Sequence[Path | None], fit: Fit | None, sample_range: Span | None, **on: Any
) -> list[Net]:
    paths, devices, nets = list(map(file_or_name, given)), choose_test_devices(on["gpus"], on["cpu"]), []
    for path in paths:
        net = kind(read_weights(locate(path)).seeing(None, sample_range), devices, on["batch_size"])
        net.weights = path
        nets.append(net.with_fit(fit))
    return nets


def as_each_sees(nets: Sequence[Classifier], images: Images, rows: Sequence[int], squares: Pixels) -> list[Pixels]:
    """Returns a batch once for each net. It is read again only for a net with another preprocessing."""
    ways = (net.preprocessing for net in nets)
    return [squares if way == images.preprocessing else np.stack([images.read(n, way) for n in rows]) for way in ways]


def open_images(
    places: Sequence[Path], preprocessing: Preprocessing, on_error: OnError = stop, split: str | None = None
) -> Files:
    """Returns files, and the images of folders, archives and prepared sets, in the order given."""
    if split and not any(map(is_set, places)):
        raise AlexNetError("--split is for a prepared set. Of photos, give the folder that holds that split.")
    files: list[tuple[str, Fetch]] = []
    for place in places:
        try:
            files += _files_at(place, preprocessing, on_error, split)
        except AlexNetError as error:
            (stop if is_set(place) else on_error)(error)
    images = Files(files, preprocessing, on_error)
    images.reads_ahead = all(os.path.isfile(at) or os.path.isdir(at) for at in places)  # noqa: PTH112, PTH113
    return images


def _files_at(
    place: Path, preprocessing: Preprocessing, on_error: OnError, split: str | None
) -> Iterator[tuple[str, Fetch]]:
    is_file = os.path.isfile(place)  # noqa: PTH113 (Path's own raises on a name that is too long)
    if is_set(place):
        for name in [split] if split else sorted(split_names(place), key=list(SPLIT_NAMES).index):
            images = open_split(place, name).as_seen_with(preprocessing, may_stretch=True)
            yield from ((path, partial(images.jpeg, row)) for row, path in enumerate(images.paths))
    elif os.path.isdir(place) or (is_file and SUFFIX.search(place.name)):  # noqa: PTH112
        yield from _files_in(place, lambda path, reason: on_error(UnreadableImageError(reason, path)))
    else:
        yield str(place), file_at(place).fetch if is_file else cache(partial(_read_pipe, place))


def _files_in(place: Path, on_fault: Callable[[str, str], None]) -> list[tuple[str, Fetch]]:
    """Sorts them by path, with numbers by value: `2.png` comes before `10.png`."""
    if not (files := list(open_folder(place, ScanCallbacks(on_fault=on_fault)).all_images())):
        raise AlexNetError(f"There are no images in {place}. Check the path.")
    found = {Path(str(file)): file.fetch for file in files}
    if files[0].store.sequential:  # it can be read quickly only in its own order
        if (size := sum(file.size for file in files)) > MAX_UNPACKED_BYTES:
            raise AlexNetError(f"{place} holds {in_units(size)} of images, too much for memory. Unpack it first.")
        unpacked = {Path(str(file)): file.read() for file in sorted(files, key=lambda file: file.position)}
        found = {path: partial(bytes, data) for path, data in unpacked.items()}
    return [(str(path), found[path]) for path in sorted(found, key=lambda path: list(map(_by_value, path.parts)))]


def _by_value(name: str) -> tuple[list[str | Decimal], str]:
    """The "0" sorts a number among other characters as its digits would."""
    return [Decimal(part) if n % 2 else f"{part}0" for n, part in enumerate(_NUMBER.split(name))], name


def _read_pipe(path: Path) -> Content:
    try:
        with path.open("rb") as stream:
            return stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        return error


def open_splits(net: Classifier, data: Path | None, *names: str) -> list[Images]:
    """Opens a prepared set or photos in classes, by default the net's own."""
    if is_photos(data := data or default_data(net.weights)):
        photos = PhotoFolder(data)
        return [photos.listed(name, net.preprocessing) for name in names]
    may_stretch = net.header.preprocessing.fit == "crop"
    return [open_split(data, name).as_seen_with(net.preprocessing, may_stretch) for name in names]


def open_as_trained(data: Path | PhotoFolder, preprocessing: Preprocessing) -> list[Images]:
    """Returns the training and the validation images, as `train` divides them."""
    if isinstance(data, Path) and not is_photos(data):
        return [open_split(data, name).as_seen_with(preprocessing) for name in ("train", "val")]
    splits = (PhotoFolder(data) if isinstance(data, Path) else data).settled(preprocessing)
    return [splits["train"], splits["val"]]


def open_to_score(data: Path | None, split: str | None, nets: Sequence[Classifier]) -> Scoring:
    """Opens the requested split, by default "val". For photos that have none, the default is "test", or else all.

    Photos that any of the nets has learnt from are left out, unless the training split is requested.
    """
    if any(net.preprocessing.ranges != nets[0].preprocessing.ranges for net in nets):
        raise AlexNetError("These nets scale images of more than 8 bits differently. Score each by itself.")
    if is_photos(data := data or default_data(*(net.weights for net in nets))):
        images = _photos_to_score(data, split, nets)
    else:
        images, *_ = (open_splits(net, data, split or "val")[0] for net in nets)
    scoring = Scoring(images, nets[0].batch_size, [net.header for net in nets if split != "train"])
    if isinstance(images, Photos):  # only now, since the net knows its photos in its own fit
        images.preprocessing = nets[0].preprocessing
    return scoring


def _photos_to_score(data: Path, split: str | None, nets: Sequence[Classifier]) -> Images:
    photos = PhotoFolder(data, only_to_score=split is None)
    source = photos.source
    if nets[0].preprocessing.ranges:
        photos.scaled(nets[0].preprocessing)
    name = split or next((name for name in ("val", "test") if name in source.splits), WHOLE)
    if split and split not in source.splits:
        raise AlexNetError(f"{data} has no split '{split}'. Choose from: {', '.join(source.splits)}.")
    if is_drawn := bool(source.held_out) and name != "test":  # the very photos that `train` holds out
        images = photos.settled(nets[0].header.preprocessing)[name]
    else:
        images = photos.listed("train" if name == WHOLE else name, nets[0].header.preprocessing)
        if any(net.header.knows_its_photos for net in nets):
            photos.keep(images.preprocessing)
    images.name = name
    may_be_seen = name == WHOLE or (name == "val" and is_drawn)
    harmless = (None, images.fingerprint if is_drawn else None)  # an imported net, or one that held these photos out
    if may_be_seen and any(not net.header.knows_its_photos and net.header.trained_on not in harmless for net in nets):
        hint = " If they were trained on it, --split val scores what they held out." if name == WHOLE else ""
        message = "The weights do not record the photos that they learnt from, so any of those in %s are scored too.%s"
        log.warning(message, data, hint)
    return images
