"""Data for people who have none: small public sets to download, and synthetic pictures to draw."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.files.download import Remote, cache_folder, fetch
from alexnet_cupy.pipelines.dataset.prepare import prepare
from alexnet_cupy.published import IMAGENET

DOWNLOADS = {
    "imagenette": Remote(
        ("https://s3.amazonaws.com/fast-ai-imageclas/imagenette2-320.tgz",), "md5:3df6f0d01a2c9592104656642f5e78a3"
    ),
    "cifar10": Remote(
        ("https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",), "md5:c32a1d4ab5d03f1284b67883e8d87530"
    ),
}

Plane = NDArray[np.float64]

# Whether a point is inside, in a frame in which the figure has a radius of 1.
FIGURES: dict[str, Callable[[Plane, Plane], NDArray[np.bool_]]] = {
    "checks": lambda x, y: (np.hypot(x, y) < 1.2) & (np.sin(5 * x) * np.sin(5 * y) > 0),
    "cross": lambda x, y: (np.maximum(abs(x), abs(y)) < 1) & (np.minimum(abs(x), abs(y)) < 0.2),
    "disc": lambda x, y: np.hypot(x, y) < 0.9,
    "dots": lambda x, y: (np.hypot(x, y) < 1.2) & (np.cos(7 * x) + np.cos(7 * y) > 1),
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.85) < 0.15,
    "stripes": lambda x, y: (np.hypot(x, y) < 1.2) & (np.sin(9 * x) > 0),
    "target": lambda x, y: (np.hypot(x, y) < 1.2) & (np.cos(13 * np.hypot(x, y)) > 0),
    "triangle": lambda x, y: (y > -0.55) & (y < 1.1 - 1.73 * abs(x)),
}


def download(name: str) -> Path:
    """Fetches the archive into the user's cache, unless it is there. Returns a folder to prepare from."""
    folder = cache_folder(name)
    fetch(DOWNLOADS[name], folder)
    if name == "imagenette":
        with replacing(folder / "synset_words.txt") as stream:
            stream.write(re.sub(b",.*", b"", IMAGENET.read_bytes()))  # each class's first name
    return folder


def draw_photos(folder: Path, size: int, train: int, val: int) -> None:
    """Draws that many of each figure into `train/<figure>/` and `val/<figure>/`, in random colours and positions."""
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for name in FIGURES:
            (folder / split / name).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                picture, path = _draw(name, size, random), folder / split / name / f"{number:04}.jpg"
                if not path.exists():  # `prepare` would take a rewritten file for a new one
                    temporary = path.with_name(f".{path.name}.partial")
                    picture.save(temporary, "JPEG", quality=92)
                    temporary.replace(path)


def synthetic_set(folder: Path, size: int, train: int, val: int) -> Path:
    """Draws and prepares a throwaway set under `folder`, and returns its path."""
    draw_photos(folder / "photos", size, train, val)
    prepare(folder / "photos", folder / "prepared", size, workers=1)
    return folder / "prepared"


def _draw(name: str, size: int, random: np.random.Generator) -> Image.Image:
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j] + random.uniform(-0.2, 0.2, (2, 1, 1))
    turned = (x + 1j * y) * np.exp(2j * np.pi * random.random()) / random.uniform(0.45, 0.7)
    dark, light = random.uniform(0, 110, 3), random.uniform(145, 255, 3)
    ink, paper = (dark, light) if random.random() < 0.5 else (light, dark)
    pixels = np.where(FIGURES[name](turned.real, turned.imag)[..., None], ink, paper)
    # The grain makes the files about as costly to decode as photographs.
    pixels += random.normal(0, 8, (size, size, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
