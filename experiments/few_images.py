"""A tenth of CIFAR-10, which a small net can overfit in minutes. The test images are all kept."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from alexnet_cupy.pipelines import open_split
from experiments.runs import run_command

TRAINING_PER_CLASS, VALIDATION_PER_CLASS = 500, 100


def prepare_few_images(cifar: Path, out: Path) -> None:
    # The new split, the one it is taken from, and which images of each class. `prepare` calls CIFAR's test set "val".
    parts = (
        ("train", "train", slice(TRAINING_PER_CLASS)),
        ("val", "train", slice(TRAINING_PER_CLASS, TRAINING_PER_CLASS + VALIDATION_PER_CLASS)),
        ("test", "val", slice(None)),
    )
    with TemporaryDirectory(dir=out.parent) as work:
        for name, source, part in parts:
            split = open_split(cifar, source)
            for label, key in enumerate(split.classes):
                folder = Path(work, "photos", name, key)
                folder.mkdir(parents=True)
                for row in np.flatnonzero(split.labels == label)[part]:
                    Image.fromarray(split.image(row)).save(folder / f"{row}.png")
        run_command("prepare", "--imagenet", Path(work, "photos"), "--size", split.size, "--out", Path(work, "set"))
        Path(work, "set").rename(out)
