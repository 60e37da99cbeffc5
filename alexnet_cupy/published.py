"""Published errors on ILSVRC-2012, for a user's to stand beside: the paper's, and a known run's after each epoch."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from alexnet_cupy.checkpoint.weights_file import WeightsFile

IMAGENET_CLASSES = 1000
IMAGENET = Path(__file__).parent / "interchange" / "imagenet_classes.txt"
"""ILSVRC-2012's classes by wnid, which is the order of Caffe's outputs and of torchvision's."""
TRAIN_IMAGES, VAL_IMAGES = 1_281_167, 50_000
PAPERS_NETS = ("alexnet", "alexnet-paper", "alexnet-half", "alexnet-conv6")

TABLE_2 = {1: (0.407, 0.182), 5: (0.381, 0.164)}
"""The top-1 and top-5 validation errors with ten crops, by the number of nets averaged."""
CENTRE_CROP = 0.425
"""The paper has no such top-1 error for this set. The logs in its authors' code have 42.3 to 42.9%."""

# The paper has no learning curve for ImageNet. These figures are from NVCaffe 0.16's published log,
# models/bvlc_alexnet/logs/alexnet_fp32.log.
KNOWN_RUN = (
    "The known run is Berkeley's AlexNet in NVCaffe's published log: batch 1,024, and a learning rate that falls "
    "from 0.02 as a square over 100 epochs. With the paper's recipe, the error should lag until each drop of the rate."
)
KNOWN_ERRORS = {
    **{4: 0.670, 8: 0.599, 12: 0.557, 16: 0.546, 20: 0.527, 24: 0.501, 32: 0.475, 40: 0.469},
    **{48: 0.464, 56: 0.453, 64: 0.433, 72: 0.437, 80: 0.434, 88: 0.419, 100: 0.414},
}
"""The top-1 validation error after each of these epochs."""
KNOWN_LOSSES = {100_000: 6.89, 500_000: 6.36, 1_000_000: 5.27, 2_600_000: 3.59}
"""The training loss after so many images."""


def is_ilsvrc_2012(classes: Sequence[str]) -> bool:
    """ILSVRC-2010 has 1,000 wnids too, but not the same ones. A key may have a name after its wnid."""
    return sorted(key[:9] for key in classes) == [line[:9] for line in IMAGENET.read_text("utf-8").splitlines()]


def has_known_run(run: WeightsFile) -> bool:
    """Whether this is one of the paper's nets, learning ILSVRC-2012 from random weights."""
    from_scratch = run.settings is not None and not run.settings.init
    return from_scratch and run.model.name in PAPERS_NETS and is_ilsvrc_2012(run.classes)


def introduce_known_run(run: WeightsFile) -> str:
    images = run.run_settings.train_images
    caveat = f" Its epoch had {TRAIN_IMAGES:,} images, and yours has {images:,}."
    return KNOWN_RUN + caveat * (abs(images / TRAIN_IMAGES - 1) > 0.01)


def describe_known_error(epoch: int) -> str:
    if (nearest := min(max(epoch, min(KNOWN_ERRORS)), max(KNOWN_ERRORS))) != epoch:
        return f"known run {KNOWN_ERRORS[nearest]:.1%} at epoch {nearest}"
    error = np.interp(epoch, list(KNOWN_ERRORS), list(KNOWN_ERRORS.values()))
    return f"known run {'' if epoch in KNOWN_ERRORS else 'about '}{error:.1%}"


def describe_papers_errors(crops: int, nets: int, images: int) -> Iterator[str]:
    one, five = ("top-1 {:.1%}, top-5 {:.1%}".format(*TABLE_2[count]) for count in (1, 5))
    if crops == 1:
        yield f"The paper's authors logged about {CENTRE_CROP:.1%} for one net with the centre crop. Table 2 uses ten."
    else:
        yield f"The paper's Table 2, with ten crops: {one} for one net" + f"; {five} for five" * (nets > 1) + "."
    if images != VAL_IMAGES:
        yield f"That is on the whole {VAL_IMAGES:,} validation images. These are {images:,}, so they may not compare."
