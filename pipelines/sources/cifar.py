"""CIFAR-10 and CIFAR-100 as their authors publish them: in batches for Python, for MATLAB or as plain bytes."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources import plain_pickle
from alexnet_cupy.pipelines.sources.files import Content, File, Store
from alexnet_cupy.pipelines.sources.source import Hints, Sample, Source
from alexnet_cupy.pipelines.sources.tree import Folder

SIZE = 32
_IMAGE_BYTES = 3 * SIZE * SIZE
# The training batches, the test batch and the class names. CIFAR-100's classes are its fine ones.
_FILES = {
    "CIFAR-10": (r"data_batch_\d+(\.bin|\.mat)?", r"test_batch(\.bin|\.mat)?", r"batches\.meta(\.txt|\.mat)?"),
    "CIFAR-100": (r"train(\.bin|\.mat)?", r"test(\.bin|\.mat)?", r"meta(\.mat)?|fine_label_names\.txt"),
}


def read(root: Folder, hints: Hints) -> Source | None:
    for edition, patterns in _FILES.items():
        train, test, meta = map(root.files_named, patterns)
        if train and (meta or edition == "CIFAR-10" or root.name.startswith("cifar-100")):
            break
    else:
        return None
    if not meta:
        raise AlexNetError(f"{root} has {edition}'s images, but not the file that names its classes. Put it there.")
    if len({file.extension for file in train}) > 1:
        raise AlexNetError(f"{root} has {edition} in two forms. Keep each in a folder of its own.")
    names, files = _read_names(meta[0]), train + test * hints.wants_val
    # A compressed archive is slow to go back in.
    batches = {file: _Batch(file, edition, names) for file in sorted(files, key=lambda file: file.position)}
    splits = {"train": train} | ({"val": test} if test and hints.wants_val else {})
    samples = {split: [sample for file in own for sample in batches[file].samples] for split, own in splits.items()}
    source = Source(f"{edition}'s batches", samples, image_size=SIZE)
    if edition == "CIFAR-10" and len(train) < 5:
        source.warnings.append(f"{root} has {len(train)} of CIFAR-10's five training batches.")
    return source


def one_of(folders: list[Folder]) -> list[Folder]:
    """torchvision keeps the archive beside its unpacked folder, which has another name."""
    editions = {match and match[0] for match in (re.match("cifar-100?-", folder.name) for folder in folders)}
    if editions == {"cifar-10-", "cifar-100-"}:
        raise AlexNetError(f"There are both CIFAR-10 and CIFAR-100. Give one, such as {folders[0]}.")
    return [min(folders, key=lambda folder: folder.is_archive)] if editions and None not in editions else folders


class _Batch(Store):
    def __init__(self, file: File, edition: str, names: list[str]) -> None:
        super().__init__(str(file))
        with _reading(file):
            if file.extension == "bin":  # each image follows its label; in CIFAR-100, a coarse and a fine one
                label_bytes = 1 if edition == "CIFAR-10" else 2
                rows = np.frombuffer(file.read(), np.uint8).reshape(-1, label_bytes + _IMAGE_BYTES)
                pixels, labels = rows[:, label_bytes:], rows[:, label_bytes - 1]
            else:
                values = _read_values(file)
                pixels, labels = map(_as_array, (values["data"], values.get("fine_labels", values.get("labels"))))
            self._planes: NDArray[np.uint8] = pixels.reshape(labels.size, 3, SIZE, SIZE)
            if pixels.dtype != np.uint8 or not 0 <= labels.min() <= labels.max() < len(names):
                raise ValueError("its pixels or its labels are out of range")
            self.samples = [
                Sample(File(self, self.path, f"{file.stem}-{row:05}", _IMAGE_BYTES, file.modified, row), names[label])
                for row, label in enumerate(labels.ravel().tolist())
            ]

    def fetch(self, file: File) -> Content:
        """As PPM, which is a header and the pixels."""
        return b"P6 %d %d 255\n" % (SIZE, SIZE) + bytes(self._planes[file.position].transpose(1, 2, 0).tobytes())


def _read_names(file: File) -> list[str]:
    with _reading(file):
        if file.extension == "txt":
            return file.text().split()
        values = _read_values(file)
        return [plain_pickle.as_text(name) for name in values.get("fine_label_names", values.get("label_names", ()))]


def _read_values(file: File) -> dict[str, Any]:
    if file.extension == "mat":
        from scipy.io import loadmat  # slow to import, and few sources need it

        return dict(loadmat(io.BytesIO(file.read()), squeeze_me=True))
    return {plain_pickle.as_text(key): value for key, value in plain_pickle.load(file.read()).items()}


def _as_array(value: Any) -> NDArray[Any]:
    return value if isinstance(value, np.ndarray) else plain_pickle.as_array(value)


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except AlexNetError:
        raise
    except Exception as error:  # a pickle can fail in any way
        reason = " ".join(str(error).split())[:200]
        raise AlexNetError(f"{file} is damaged or is not CIFAR's ({reason}). Download it again.") from error
