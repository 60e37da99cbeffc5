"""`check`'s part for the feeds: DALI on the card against Pillow."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.checks.finding import Finding
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.pipelines.feeds.choice import FeedOptions, has_dali
from alexnet_cupy.pipelines.feeds.comparison import MAX_GREY_LEVELS, grey_levels_apart
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan
from alexnet_cupy.pipelines.prepared.split import open_split
from alexnet_cupy.pipelines.preparing.synthetic import synthetic_set

PART = "DALI feed"
BATCH_SIZE, BATCHES = 7, 6  # of 24 images, so the fourth is short and the fifth starts an epoch


def check_dali_feed(model: ModelSpec, device: Device) -> Finding:
    if not has_dali():
        return Finding("skipped", PART, "DALI is not installed")
    from alexnet_cupy.pipelines.feeds.dali_feed import crop_batches, jpeg_batches

    with TemporaryDirectory() as folder, ThreadPoolExecutor(2) as threads:
        split, spec = (open_split(synthetic_set(Path(folder), model.input.size, train=3, val=1), "train"), model.input)
        plan = TrainingPlan(model, len(split), BATCH_SIZE, 0, split.eigenvalues, split.eigenvectors)
        jpegs = jpeg_batches(split, plan.draws(), spec, threads)
        with closing(crop_batches(jpegs, spec.crop, device, BATCH_SIZE, 2, FeedOptions.hardware_share)) as feed:
            # All are fetched before any is read, as in training: DALI must leave a held batch alone.
            batches = list(islice(feed, BATCHES))
            apart = max(
                grey_levels_apart(batch, draw, split, spec.crop, device, threads)
                for batch, draw in zip(batches, plan.draws(), strict=False)
            )
    return Finding.within(PART, apart, MAX_GREY_LEVELS, "grey levels from Pillow's")
