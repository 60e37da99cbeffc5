"""Real photos for people who have no ImageNet."""

import logging
from pathlib import Path

import pooch

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.atomic import replacing

IMAGENETTE_URL = "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz"
IMAGENETTE_MD5 = "3df6f0d01a2c9592104656642f5e78a3"

_CLASS_NAMES = """\
n01440764 tench
n02102040 English springer
n02979186 cassette player
n03000684 chain saw
n03028079 church
n03394916 French horn
n03417042 garbage truck
n03425413 gas pump
n03445777 golf ball
n03888257 parachute
"""


def imagenette_folder() -> Path:
    return Path(pooch.os_cache("alexnet-cupy")) / "imagenette"


def download_imagenette() -> Path:
    """Fetch the archive into the user's cache, unless it is there, and return a folder to prepare from."""
    folder = imagenette_folder()
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        pooch.retrieve(IMAGENETTE_URL, f"md5:{IMAGENETTE_MD5}", "imagenette2-320.tgz", folder)
    except OSError as error:  # which the errors of `requests` are too
        raise AlexNetError(
            f"Cannot download {IMAGENETTE_URL} to {folder} ({error.strerror or type(error).__name__}). "
            "Try again, or fetch it another way and give it to --imagenet."
        ) from error
    except ValueError as error:
        raise AlexNetError(f"The download of {IMAGENETTE_URL} fails its checksum. Try again.") from error
    with replacing(folder / "synset_words.txt") as draft:
        draft.write(_CLASS_NAMES.encode())
    return folder
