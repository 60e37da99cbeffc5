"""From an image's own colour space, such as a phone's Display P3, to the sRGB that the network is trained on."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
_ROUNDING = 2  # by which the many sRGB profiles differ from one another


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """`image` is RGB, CMYK or grey. As in a viewer, a profile that is damaged or for other channels is ignored."""
    if profile and _MODES.get(profile[16:20]) == image.mode and (transform := _transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = Image.fromarray(np.mgrid[:256:51, :256:51, :256:51].reshape(3, 1, -1).T.astype(np.uint8)).convert(mode)
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(change).max() > _ROUNDING else None
