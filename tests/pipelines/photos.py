"""Small drawn photos, and the trees and archives that people keep photos in."""

import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import savemat

from alexnet_cupy.files.preprocessing import Preprocessing
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.jobs.data import open_images

WNIDS = ["n01440764", "n01751748", "n02119789"]
WORDS = ["tench, Tinca tinca", "sea snake", "kit fox, Vulpes macrotis"]
DEVKIT_IDS = [2, 3, 1]
VAL_LABELS = [1, 2, 0, 0, 2, 1]


def encode(image, format="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


class FullSize(Preprocessing):
    def _resized(self, image):
        return image

    _padded = _resized


def decode(photo):
    """All of a path's, some bytes' or a PIL image's picture."""
    whole = FullSize(0)
    return Image.fromarray(
        open_images([Path(photo)], whole).read(0) if isinstance(photo, Path | str) else whole.read(photo).pixels
    )


def central_square(image, size):
    return Image.fromarray(Preprocessing(size).read(image).pixels)


def photo(label, seed=0, size=(24, 20)):
    """Noise in which channel `label` is the brightest, so that a test can tell the class from the pixels."""
    pixels = np.random.default_rng([label, seed]).integers(0, 100, (size[1], size[0], 3), np.uint8)
    pixels[..., label] += 150
    return encode(Image.fromarray(pixels))


def scene(seed, side=96):
    """Smooth, and unlike any other."""
    cells = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(cells).resize((side, side), Image.Resampling.BICUBIC)


def class_of(pixels):
    return int(pixels.mean(axis=(0, 1)).argmax())


def class_photos(label, count=2):
    return {f"{WNIDS[label]}_{i}.JPEG": photo(label, i) for i in range(count)}


def train_tree(count=2):
    return {wnid: class_photos(label, count) for label, wnid in enumerate(WNIDS)}


def flat_val(prefix="ILSVRC2012_val"):
    return {f"{prefix}_{i + 1:08}.JPEG": photo(label, 100 + i) for i, label in enumerate(VAL_LABELS)}


def sorted_val():
    tree = {wnid: {} for wnid in WNIDS}
    for (name, data), label in zip(flat_val().items(), VAL_LABELS, strict=True):
        tree[WNIDS[label]][name] = data
    return tree


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def val_table(row):
    """`row` takes an image's name and its class number."""
    return lines(map(row, flat_val(), VAL_LABELS))


def ground_truth():
    return lines(DEVKIT_IDS[label] for label in VAL_LABELS)


def devkit(edition="ILSVRC2012"):
    rows = [*sorted(zip(DEVKIT_IDS, WNIDS, WORDS, [0, 0, 0], strict=True)), (4, "n00001740", "entity", 3)]
    fields = [(name, object) for name in (f"{edition}_ID", "WNID", "words", "num_children")]
    meta = io.BytesIO()
    savemat(meta, {"synsets": np.array(rows, fields)})
    return {"data": {"meta.mat": meta.getvalue(), f"{edition}_validation_ground_truth.txt": ground_truth()}}


def flatten(tree, prefix=""):
    """A tree is a dict from names to bytes, text or further trees."""
    for name, content in tree.items():
        if isinstance(content, dict):
            yield from flatten(content, f"{prefix}{name}/")
        else:
            yield prefix + name, content.encode() if isinstance(content, str) else content


def write_tree(root, tree):
    for name, data in flatten(tree):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def tar(tree, compression=""):
    """Members go in backwards, since real archives are in no useful order."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=f"w:{compression}") as archive:
        for name, data in reversed(list(flatten(tree))):
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return stream.getvalue()


def zipped(tree):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in flatten(tree):
            archive.writestr(name, data)
    return stream.getvalue()


def assert_labels_match_pixels(folder, split, count):
    images = open_split(folder, split)
    assert len(images) == count
    assert [class_of(images.image(i)) for i in range(count)] == images.labels.tolist()
