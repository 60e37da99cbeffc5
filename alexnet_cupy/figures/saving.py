"""Writing a picture, and putting users' names into one."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from PIL import ExifTags, Image

from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.files.locking import FolderLock
from alexnet_cupy.files.outputs import SIGNATURE
from alexnet_cupy.files.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)


def save_picture(
    picture: "Image.Image | Figure", path: Path, lock: FolderLock | None = None, warn: bool = True
) -> None:
    """In the format that the name's ending asks for."""
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = SIGNATURE
    with replacing(path, lock) as draft:
        if not write_picture(picture, draft, path.suffix.lower(), exif=exif.tobytes()) and warn:
            log.warning("The font lacks some letters in %s, as do all installed ones. Add one, such as Noto.", path)


def write_picture(picture: "Image.Image | Figure", stream: BinaryIO, ending: str, **options: Any) -> bool:
    """The options are Pillow's. False if no font has some letter."""
    if isinstance(picture, Image.Image):
        picture.save(stream, Image.registered_extensions()[ending], **options)
        return True
    from alexnet_cupy.figures.fonts import find_letters

    has_letters = find_letters(picture)
    picture.savefig(stream, format=ending[1:], pil_kwargs=options)
    return has_letters


def caption(name: str, letters: int) -> str:
    """Safe from matplotlib, which takes what stands between dollar signs for a formula.

    It is shortened in the middle, since names that begin alike differ at the end.
    """
    if len(name := printable(name)) > letters:
        name = f"{name[: letters // 2]}…{name[len(name) - (letters - 1) // 2 :]}"
    return name.replace("$", r"\$")
