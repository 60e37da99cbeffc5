"""Writes CSV tables, and recognises alexnet-cupy's outputs by content: a command replaces no other file."""

import codecs
import csv
import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.text import printable

SIGNATURE = "alexnet-cupy"
LOG_TITLE = b"# What alexnet-cupy said about this run\n"
PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff")

# A table has no room for a signature, so it is known by its header. List the headers of all releases here.
_TABLES = (
    rb"class,name,images,top1_error,top5_error",
    rb"file,label(,guess\d,probability\d)+(,path)?",
    rb"file(,guess\d+,name\d+,probability\d+)+",
    rb"split,class,file,reason",
    rb"image,split,class,file",
    rb"run(,[\w-]+)*,top1_error,top1_low,top1_high,images,top5_error,mean_class_error,best_epoch",
)
_STARTS = {
    ".csv": rb"(%b)\r\n" % b"|".join(_TABLES),
    ".jsonl": rb'\{"epoch":\d+,"step":\d+,"lr":[^,]+,"train_loss":[^,]+,"train_top1_error":',
    ".json": rb'\{"from_run": "',
    ".log": LOG_TITLE,
    ".onnx": rb"\x08.\x12\x0calexnet-cupy",  # the IR version, then the producer's name
    **dict.fromkeys((".html", ".htm"), rb'.{0,500}<meta name="generator" content="alexnet-cupy'),
}

Row = Sequence[str | float | None]


def require_replaceable(path: Path, flag: str) -> None:
    if path.exists() and path.stat().st_size and not is_ours(path):
        verb = "draw" if path.suffix.lower() in PICTURES else "write"
        remedy = f"Move it, or choose another {flag}" if flag.startswith("--") else "Move it"
        raise AlexNetError(f"{flag} would replace {path}, which alexnet-cupy did not {verb}. {remedy}.")


def is_ours(path: Path) -> bool:
    """True if alexnet-cupy wrote the file. The libraries are imported late, to keep `--help` fast."""
    ending = path.suffix.lower()
    with suppress(Exception):  # an untrusted file can make a parser raise anything
        if ending in _STARTS:
            with path.open("rb") as stream:
                return bool(re.match(_STARTS[ending], stream.read(1 << 20), re.DOTALL))
        if ending == ".safetensors":
            from safetensors import safe_open

            with safe_open(path, "numpy") as tensors:
                return bool(tensors.metadata()["producer"] == SIGNATURE)
        if ending == ".h5":
            from alexnet_cupy.files.hdf5 import open_file

            with path.open("rb") as stream, open_file(stream) as file:
                return {"format_version", "kind"} <= set(file.attrs)
        from PIL import ExifTags, Image

        with Image.open(path) as picture:
            return picture.getexif().get(ExifTags.Base.Software) == SIGNATURE
    return False


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Row]) -> None:
    with replacing(path) as temporary:
        _write_rows(temporary, chain([header], rows))


@contextmanager
def growing_csv(path: Path, header: Sequence[str]) -> Iterator[Callable[[Iterable[Row]], None]]:
    """Yields a function that appends rows and flushes them, so that they survive a killed command.

    An earlier file stays until the first rows come.
    """
    with ExitStack() as stack:
        stream: BinaryIO | None = None

        def add(rows: Iterable[Row]) -> None:
            nonlocal stream
            if stream:
                _write_rows(stream, rows)
                return
            with replacing(path) as temporary:
                _write_rows(temporary, chain([header], rows))
            stream = stack.enter_context(path.open("ab"))

        yield add


def _write_rows(stream: BinaryIO, rows: Iterable[Row]) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(stream))
    for row in rows:
        writer.writerow([_no_formula(cell) if isinstance(cell, str) else cell for cell in row])
    stream.flush()


def _no_formula(cell: str) -> str:
    """Prevents CSV injection: a spreadsheet would run a file name that starts with `=`."""
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def require_no_loop(path: Path, flag: str) -> None:
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise AlexNetError(f"{path} goes through a link that leads to itself. Choose another {flag}.") from error


def is_same_place(first: str | Path, second: str | Path) -> bool:
    """True if two paths name the same file, even one that does not exist yet."""
    try:
        return Path(first).samefile(second)
    except OSError:
        exists = os.path.lexists(first) or os.path.lexists(second)
        return not exists and Path(os.path.realpath(first)) == Path(os.path.realpath(second))
