"""Reads data sets whose images are packed into a few files: CIFAR, MNIST's idx, parquet and WebDataset."""

import gzip
import io
import json
import pickle
import pickletools
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from math import inf, prod
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError, requiring_extra
from alexnet_cupy.pipelines.sources.imagenet import Nearby
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, WNID, split_name
from alexnet_cupy.pipelines.sources.stores import Content, File, Store, kept_open, reporting_damage
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable, Row
from alexnet_cupy.pipelines.sources.tree import Folder

_CIFAR_SHAPE = (3, 32, 32)
_MAX_ITEMS, _MAX_IDX_BYTES = 2_000_000, 1 << 30  # in one file
# The training batches, the test batch and the class names. CIFAR-100's classes are its fine ones.
_CIFAR_FILES = {
    "CIFAR-10": (r"data_batch_\d+(\.bin|\.mat)?", r"test_batch(\.bin|\.mat)?", r"batches\.meta(\.txt|\.mat)?"),
    "CIFAR-100": (r"train(\.bin|\.mat)?", r"test(\.bin|\.mat)?", r"meta(\.mat)?|fine_label_names\.txt"),
}
_IDX = r"(.*?)(train|t10k|test)[-_]images[-_.]idx3[-_]ubyte(\.gz)?"
_LABEL_COLUMNS = ("label", "labels", "fine_label")
_NO_LABEL = "-1"


class _ArrayStore(Store):
    def __init__(self, file: File, planes: NDArray[np.uint8], labels: list[str]) -> None:
        super().__init__(str(file))
        self._file, self._planes, self._labels = file, planes, labels

    def rows(self, split: str) -> Iterator[Row]:
        for n, (image, label) in enumerate(zip(self._planes, self._labels, strict=True)):
            file = File(self, self.path, f"{self._file.stem}-{n:05}", image.size, self._file.modified, n)
            yield Row(file, split, label)

    def fetch(self, file: File) -> Content:
        """Returns the image as a PPM file, which is only a header and the pixels."""
        pixels = self._planes[file.position].transpose(1, 2, 0)
        return b"P6 %d %d 255\n" % pixels.shape[1::-1] + bytes(pixels.tobytes())


def read_cifar(root: Folder, nearby: Nearby, flags: Flags) -> ImageTable | None:
    for edition, patterns in _CIFAR_FILES.items():
        train, test, meta = map(root.files_named, patterns)
        if train and (meta or edition == "CIFAR-10" or root.name.startswith("cifar-100")):
            break
    else:
        return None
    if not meta:
        raise AlexNetError(f"{root} has {edition}'s images, but not the file that names its classes. Put it there.")
    if len({file.extension for file in train}) > 1:
        raise AlexNetError(f"{root} has {edition} in two forms. Keep each in a folder of its own.")
    names, table = _read_cifar_names(meta[0]), ImageTable(f"{edition}'s batches", image_size=32)
    # Read in the order of storage, because seeking backwards in a compressed archive is slow.
    batches = {f: _read_cifar_batch(f, edition, names) for f in sorted(train + test, key=lambda f: f.position)}
    table.rows = [row for file in train + test for row in batches[file].rows("train" if file in train else "val")]
    if edition == "CIFAR-10" and len(train) < 5:
        table.warnings.append(f"{root} has {len(train)} of CIFAR-10's five training batches.")
    return table


def without_cifar_archive(folders: list[Folder]) -> list[Folder]:
    """Keeps one of CIFAR's folders: torchvision leaves the archive beside the unpacked folder, under another name."""
    editions = {match and match[0] for match in (re.match("cifar-100?-", folder.name) for folder in folders)}
    if editions == {"cifar-10-", "cifar-100-"}:
        raise AlexNetError(f"There are both CIFAR-10 and CIFAR-100. Give one, such as {folders[0]}.")
    return [min(folders, key=lambda folder: folder.is_archive)] if editions and None not in editions else folders


def _read_cifar_batch(file: File, edition: str, names: list[str]) -> _ArrayStore:
    with reporting_damage(file, "damaged or is not CIFAR's", (Exception,)):  # a pickle can fail in any way
        if file.extension == "bin":  # each image follows its label; in CIFAR-100, a coarse and a fine one
            label_bytes = 1 if edition == "CIFAR-10" else 2
            rows = np.frombuffer(file.read(), np.uint8).reshape(-1, label_bytes + np.prod(_CIFAR_SHAPE))
            pixels, labels = rows[:, label_bytes:], rows[:, label_bytes - 1]
        else:
            values = _read_cifar_dict(file)
            pixels, labels = map(_as_array, (values["data"], values.get("fine_labels", values.get("labels"))))
        if pixels.dtype != np.uint8 or not 0 <= labels.min() <= labels.max() < len(names):
            raise ValueError("its pixels or its labels are out of range")
        return _ArrayStore(file, pixels.reshape(labels.size, *_CIFAR_SHAPE), [names[n] for n in labels.ravel()])


def _read_cifar_names(file: File) -> list[str]:
    with reporting_damage(file, "damaged or is not CIFAR's", (Exception,)):
        if file.extension == "txt":
            return file.text().split()
        values = _read_cifar_dict(file)
        return [_as_text(name) for name in values.get("fine_label_names", values.get("label_names", ()))]


def _read_cifar_dict(file: File) -> dict[str, Any]:
    if file.extension == "mat":
        from scipy.io import loadmat  # slow to import, and few sources need it

        return dict(loadmat(io.BytesIO(file.read()), squeeze_me=True))
    for count, (operation, argument, _) in enumerate(pickletools.genops(data := file.read())):
        is_index = operation.name.endswith("PUT") and isinstance(argument, int)  # the unpickler makes room up to it
        _require_few(file, max(count, cast(int, argument)) if is_index else count)
    values = _RestrictedUnpickler(io.BytesIO(data), encoding="bytes").load()
    return {_as_text(key): value for key, value in values.items()}


class _RecordedCall:
    """Stands in for NumPy's classes, which do not check what a pickle gives them."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    """Reads plain values and arrays of integers. Whatever else a pickle names is refused, so nothing in it runs."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return type(name, (_RecordedCall,), {})  # a new class each time, since a pickle may alter it
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: str.encode(text, "latin-1")
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is not plain data")


def _as_array(value: Any) -> NDArray[Any]:
    if not isinstance(value, _RecordedCall):
        return value if isinstance(value, np.ndarray) else np.fromiter(value, np.int64)
    if hasattr(value, "state"):
        _, shape, dtype, is_fortran, data = value.state
    else:
        data, dtype, shape, order = value.arguments
        is_fortran = order == "F"
    code = _as_text(dtype.arguments[0])
    if code not in ("u1", "i4", "i8"):
        raise ValueError("an array is not of integers")
    return np.frombuffer(data, f"<{code}").reshape(shape, order="F" if is_fortran else "C")


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else bytes.decode(value)  # Python 2's strings are bytes


def read_idx(root: Folder, nearby: Nearby, flags: Flags) -> ImageTable | None:
    root = (root.folder("processed") and root.folder("raw")) or root  # as torchvision once kept them
    names = ((re.fullmatch(_IDX, file.name.lower()), file) for file in root.files_named(_IDX))
    files = {(name[1], "train" if name[2] == "train" else "val"): file for name, file in names if name}
    if len(sets := sorted({prefix for prefix, _ in files})) > 1:
        raise AlexNetError(f"{root} has the idx files of {len(sets)} data sets. Keep each in a folder of its own.")
    table = ImageTable("idx files")
    for (prefix, split), file in sorted(files.items()):
        start = re.escape(file.name.lower().rpartition("images")[0])
        if not (label_files := root.files_named(rf"{start}labels.idx1.ubyte(\.gz)?")):
            raise AlexNetError(f"{file} has no file of labels beside it. Put it there.")
        pixels, labels = _read_idx(file, 3), _read_idx(label_files[0], 1)
        if len(pixels) != len(labels):
            raise AlexNetError(f"{file} has {len(pixels):,} images, but {label_files[0]} has {len(labels):,} labels.")
        upright = pixels.swapaxes(1, 2) if prefix.startswith("emnist") else pixels  # EMNIST is stored transposed
        planes = np.broadcast_to(upright[:, None], (len(pixels), 3, *upright.shape[1:]))
        table.rows += _ArrayStore(file, planes, list(map(str, labels.tolist()))).rows(split)
        table.image_size = min(pixels.shape[1:])
    return table if files else None


def _read_idx(file: File, dimensions: int) -> NDArray[np.uint8]:
    with reporting_damage(file, "damaged or is not an idx file", (Exception,)):
        stream = io.BytesIO(data := file.read())
        unpacked = gzip.GzipFile(fileobj=stream) if data[:2] == b"\x1f\x8b" else stream
        kind, *shape = struct.unpack(f">{1 + dimensions}I", unpacked.read(4 + 4 * dimensions))
        if kind != 0x800 + dimensions or (0 in shape[1:] and shape[0] <= _MAX_ITEMS):
            raise ValueError("it does not hold bytes of the usual shape")
        _require_few(file, shape[0], prod(shape))
        return np.frombuffer(unpacked.read(prod(shape) + 1), np.uint8).reshape(shape)


def _require_few(file: File, items: int, size: int = 0) -> None:
    if items > _MAX_ITEMS or size > _MAX_IDX_BYTES:
        raise AlexNetError(f"{file} has too many objects or bytes. The limits are {_MAX_ITEMS:,} and 1 GiB. Check it.")


def read_parquet(root: Folder, nearby: Nearby, flags: Flags) -> ImageTable | None:
    """Reads Hugging Face's shards, which have a column of encoded images and a column of labels."""
    inner = [f for f in root.folders if not f.is_archive and (f.name == "data" or _shard_split(f.name))]
    files = [(place, file) for place in (root, *inner) for file in place.files_named(r"(?!metadata\.).*\.parquet")]
    if not files or any(folder.folders for folder in inner):  # beside class folders, they are metadata
        return None
    rows: list[Row] = []
    names: list[str] = []
    for place, file in files:
        shard = _ParquetStore(file)
        if names and shard.class_names not in ([], names):
            raise AlexNetError(f"{file} numbers its classes unlike the other shards. Keep one data set's only.")
        names = names or shard.class_names
        rows += shard.rows(_shard_split(file.name, "" if place is root else place.name) or "train")
    return _table_of_shards("Hugging Face parquet shards", rows, nearby, names)


def read_webdataset(root: Folder, nearby: Nearby, flags: Flags) -> ImageTable | None:
    """Reads numbered tars in which each image has a `.cls` file of the same name."""
    shards = [
        (_shard_split(tar.name, "" if place is root else place.name) or "train", tar)
        for place in [f for f in root.folders if not f.is_archive and _shard_split(f.name)] or [root]
        for tar in place.folders
        if tar.is_archive and (re.search(r"\d$", tar.name) or _shard_split(tar.name))
    ]
    first = next((tar for split, tar in shards if split == "train"), None)
    if not (first and any(row.label != _NO_LABEL for row in _rows_of_tar(first, "train"))):
        return None
    rows: list[Row] = []
    for split, tar in shards:
        rows += _rows_of_tar(tar, split)
        tar.forget()  # the listings of the .cls and .json files would triple the memory
    return _table_of_shards("WebDataset shards", rows, nearby, [])


def _rows_of_tar(tar: Folder, split: str) -> Iterator[Row]:
    for folder in tar.walk():
        labels = {file.name.partition(".")[0]: file.text().strip() for file in folder.files if file.extension == "cls"}
        for image in folder.images:
            yield Row(image, split, labels.get(image.name.partition(".")[0]) or _NO_LABEL)


def _shard_split(*names: str) -> str | None:
    """Returns the last split in the first name that has any: a shard is named like `imagenet1k-validation-07`."""
    words = (word for name in names for word in reversed(re.split("[^a-z]+", name.lower())))
    usual = (split for word in words for split, regex in SPLIT_NAMES.items() if re.fullmatch(regex, word))
    others = (named.split for name in names if (named := split_name(name)) and named.split in SPLIT_NAMES)  # as `dev`
    return next(usual, None) or next(others, None)


def _table_of_shards(layout: str, rows: list[Row], nearby: Nearby, names: list[str]) -> ImageTable:
    """Replaces class numbers by wnids where the source shows them for certain. `names` are the classes' by number."""
    table = ImageTable(layout, rows)
    if not (training := table.rows_in("train")):
        raise AlexNetError(f"The {layout} have no training images. Add the shards with 'train' in their name.")
    pairs = {(str(row.label), match[0] if (match := re.search(WNID, row.file.name)) else "") for row in training}
    wnids = dict(pairs)
    if not len(pairs) == len(wnids) == len(set(wnids.values()) - {""}):  # the file names do not give one wnid a class
        listed = names if names and all(re.fullmatch(WNID, name) for name in names) else nearby.class_list()
        by_number = {str(number): wnid for number, wnid in enumerate(listed)}
        wnids = by_number if by_number.keys() == wnids.keys() else {}
    table.readable_names = {wnids.get(str(number), str(number)): name for number, name in enumerate(names)}
    for row in rows:
        label = str(row.label)
        if label == _NO_LABEL and row.split != "test":
            raise AlexNetError(f"{row.file} has no label. Label it, or remove that shard.")
        row.label = None if label == _NO_LABEL else sys.intern(wnids.get(label, label))
    return table


class _ParquetStore(Store):
    sequential = True

    def __init__(self, file: File) -> None:
        super().__init__(str(file))
        self.modified = file.modified
        with _open_parquet(self.path) as table:
            _require_few(file, table.metadata.num_rows)
            schema = table.schema_arrow
            images = [column.path for column in table.schema if column.path.endswith(".bytes")]
            labels = [name for name in _LABEL_COLUMNS if name in schema.names]
            if not (images and labels):
                raise AlexNetError(f"{file} needs an image and a label column, but has {', '.join(schema.names)}.")
            self.image_column, self.label_column = images[0].removesuffix(".bytes"), labels[0]
            info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            names = info.get("features", {}).get(self.label_column, {}).get("names", [])
            self.class_names = [str(name) for name in names]

    def rows(self, split: str) -> Iterator[Row]:
        with _open_parquet(self.path) as table:
            rows = table.read([self.label_column, f"{self.image_column}.path"]).to_pylist()
        for position, row in enumerate(rows):
            path, label = (row.get(self.image_column) or {}).get("path"), row[self.label_column]
            name = str(path).rpartition("/")[2] if path else f"row-{position}"
            file = File(self, self.path, name, 0, self.modified, position)
            yield Row(file, split, _NO_LABEL if label is None else str(label))

    def fetch(self, file: File) -> Content:
        cursor = kept_open(self, lambda: SimpleNamespace(position=inf))
        if file.position < cursor.position:
            cursor.images, cursor.position = _parquet_images(self.path, self.image_column), 0
        skipped, cursor.position = file.position - cursor.position, file.position + 1
        return next(islice(cursor.images, skipped, None), b"")


def _parquet_images(path: str, column: str) -> Iterator[bytes]:
    with _open_parquet(path) as table:
        for batch in table.iter_batches(32, columns=[f"{column}.bytes"], use_threads=False):
            yield from ((image or {}).get("bytes") or b"" for image in batch.column(0).to_pylist())


@contextmanager
def _open_parquet(path: str) -> Iterator[Any]:
    with requiring_extra("parquet", f"Reading {path}"):
        from pyarrow import ArrowException, parquet
    errors = (ArrowException, OSError, ValueError, AttributeError)
    with reporting_damage(path, errors=errors), Path(path).open("rb") as stream:
        yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
