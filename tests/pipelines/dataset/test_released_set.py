"""Every release opens the prepared sets of every earlier one. Never make these files again."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset.raw import RawPixels

VERSION_1 = Path(__file__).parents[2] / "released" / "v1" / "prepared"
CLASSES = ["n01440764", "n01751748", "n02119789"]


@pytest.mark.parametrize(
    ("split", "labels", "names"),
    [
        ("train", [0, 0, 1, 1, 2, 2], [f"{wnid}_{i}.JPEG" for wnid in CLASSES for i in range(2)]),
        ("val", [1, 2, 0, 0, 2, 1], [f"ILSVRC2012_val_{n:08}.JPEG" for n in range(1, 7)]),
    ],
)
def test_version_1_opens_whole(split, labels, names):
    images = open_split(VERSION_1, split)
    assert (images.classes, images.labels.tolist(), images.names) == (CLASSES, labels, names)
    assert images.class_names == ["tench, Tinca tinca", "sea snake", "kit fox, Vulpes macrotis"]
    assert images.fingerprint == "cdad8b56bed12fe20c22586c46b52f58569e64969d701a9afd3346bc237d8545"
    pixels = np.stack([images.image(i) for i in range(len(images))])
    assert pixels.shape == (6, 16, 16, 3)
    assert pixels.mean(axis=(1, 2)).argmax(axis=1).tolist() == labels  # each class was drawn in its colour
    assert images.mean[3, 5].tolist() == pytest.approx([94.33334, 91.0, 92.0])
    assert images.eigenvalues.tolist() == pytest.approx([7703.707, 7589.3696, 322.0231])
    assert images.eigenvectors[:, 0].tolist() == pytest.approx([0.8154704, -0.3586151, -0.45431626])


@pytest.mark.parametrize("split", ["train", "val"])
def test_its_raw_pixels_open_whole(split, tmp_path):
    for folder in (VERSION_1, VERSION_1.with_name("raw")):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    images, pixels = open_split(tmp_path, split), np.zeros((6, 16, 16, 3), np.uint8)
    with ThreadPoolExecutor(1) as threads:
        RawPixels(images, threads)(np.arange(6), pixels)
    assert np.array_equal(pixels, [images.image(i) for i in range(6)])
