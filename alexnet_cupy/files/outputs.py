"""One rule for every output: a command replaces only a file that alexnet-cupy wrote. Its content tells."""

import re
from contextlib import suppress
from pathlib import Path

from alexnet_cupy.errors import AlexNetError

SIGNATURE = "alexnet-cupy"
PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff")

# A table has no room for a signature, so it is known by its header. Those of all releases belong here.
_TABLES = (
    rb"class,name,images,top1_error,top5_error",
    rb"file,label(,guess\d,probability\d)+(,path)?",
    rb"file(,guess\d+,name\d+,probability\d+)+",
    rb"split,class,file,reason",
    rb"image,split,class,file",
)
_STARTS = {
    ".csv": rb"(%b)\r\n" % b"|".join(_TABLES),
    ".jsonl": rb'\{"epoch":\d+,"step":\d+,"lr":[^,]+,"train_loss":[^,]+,"train_top1_error":',
    ".onnx": rb"\x08.\x12\x0calexnet-cupy",  # the IR version, then the producer's name
    **dict.fromkeys((".html", ".htm"), rb'.{0,500}<meta name="generator" content="alexnet-cupy'),
}


def require_replaceable(path: Path, flag: str) -> None:
    if path.exists() and path.stat().st_size and not is_ours(path):
        verb = "draw" if path.suffix.lower() in PICTURES else "write"
        remedy = f"Move it, or choose another {flag}" if flag.startswith("--") else "Move it"
        raise AlexNetError(f"{flag} would replace {path}, which alexnet-cupy did not {verb}. {remedy}.")


def is_ours(path: Path) -> bool:
    """The libraries are imported on demand, since `--help` would wait for them."""
    ending = path.suffix.lower()
    with suppress(Exception):  # a stranger's file can make a parser raise anything
        if ending in _STARTS:
            with path.open("rb") as stream:
                return bool(re.match(_STARTS[ending], stream.read(1 << 20), re.DOTALL))
        if ending == ".safetensors":
            from safetensors import safe_open

            with safe_open(path, "numpy") as tensors:
                return bool(tensors.metadata()["producer"] == SIGNATURE)
        if ending == ".h5":
            import h5py

            with path.open("rb") as stream, h5py.File(stream) as file:
                return {"format_version", "kind"} <= set(file.attrs)
        from PIL import ExifTags, Image

        with Image.open(path) as picture:
            return picture.getexif().get(ExifTags.Base.Software) == SIGNATURE
    return False
