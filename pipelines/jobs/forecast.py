"""Times the data loader with the network, and forecasts from that how long a whole run would take."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from time import perf_counter
from typing import Any

import numpy as np

from alexnet_cupy.backends.interface import synchronize
from alexnet_cupy.batch import Augmentations, Batch
from alexnet_cupy.checks import speed
from alexnet_cupy.config import LoaderOptions
from alexnet_cupy.models.geometry import ceil_div
from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines.dataset.split import Split
from alexnet_cupy.pipelines.feeds.loaders import Loader, Sampling, held_shares, open_feeds
from alexnet_cupy.pipelines.feeds.plan import BatchPlan, TrainingPlan
from alexnet_cupy.training.checkpointer import TIME_SHARE

WARM_UP_BATCHES = 12  # more than a loader prefetches, so that no timed batch was ready beforehand
FEED_SECONDS = 2.0
NEARLY = 0.85
"""A part limits the run if, alone, it takes this share of the time."""


@dataclass(frozen=True)
class FeedTrial:
    network: Network
    split: Split
    loader: Loader
    options: LoaderOptions

    def seconds(self, held: float = 0, is_divided: bool = False, validates: bool = False) -> float:
        """Returns the time of a step with its feed, if the cache holds this share of the images."""
        with self._batches(held, is_divided) as batches:
            self.network.infer(next(batches))  # this fills the cache
            self.network.collect(everything=True)
            return speed.step_seconds(self.network, batches, validates)

    def seconds_alone(self, held: float = 0, is_divided: bool = False) -> float:
        """Returns the time that the data loader alone takes for a batch."""

        def take(count: int) -> int:
            _alive = list(islice(batches, count))
            synchronize(*(device.feed for device in self.network.devices))  # DALI makes them wait for each batch
            return count

        with self._batches(held, is_divided) as batches:
            take(WARM_UP_BATCHES)
            taken, start = 0, perf_counter()
            while perf_counter() - start < FEED_SECONDS:
                taken += take(4)
            return (perf_counter() - start) / taken

    @contextmanager
    def _batches(self, held: float, is_divided: bool) -> Iterator[Iterator[Batch]]:
        """Full batches. A real cache would take an epoch to fill, so the first batch stands for all that it holds."""
        size, split, model = self.network.batch_size, self.split, self.network.model
        images = max(len(split) // size * size, size)
        plan = TrainingPlan(model, images, size, 0, split.eigenvalues, split.eigenvectors)
        first = BatchPlan(np.arange(size) % len(split), Augmentations.central(size, split.size, model.input.crop))
        later = (
            BatchPlan(np.where(each.rows < held * images, each.rows % size, each.rows) % len(split), each.views)
            for each in plan.batch_plans()
        )
        room = ceil_div(size, 1 + is_divided) + 0.5 if held else 0
        options = replace(self.options, cache_gb=room * split.size**2 * 3 / 1e9)
        sampling = Sampling(split, chain([first], later), size)
        with open_feeds(self.loader, options, self.network.input_stage, [sampling]) as (batches,):
            yield batches


def forecast(trial: FeedTrial, val_images: int, step: float, streamed: float) -> dict[str, Any]:
    """`step` is the seconds of a step alone, and `streamed` those of one whose images must all be decoded."""
    network, images = trial.network, (len(trial.split), val_images)
    (held, val_held), is_divided = held_shares(trial.loader, trial.options, network.input_stage, images)
    later = trial.seconds(held, is_divided) if held else streamed
    validation = trial.seconds(val_held, is_divided, validates=True)
    if step > NEARLY * later:
        limit = "step"
    elif network.devices[0].gpu_id is None or trial.seconds_alone(held, is_divided) > NEARLY * later:
        limit = "decoder"
    else:
        limit = "link"
    epochs, (steps, val_steps) = network.model.training.epochs, (ceil_div(each, network.batch_size) for each in images)
    seconds = run_seconds(epochs, steps * streamed, steps * later, val_steps * validation)
    return {"epochs": epochs, "images": images[0], "cached_share": held, "hours": seconds / 3600, "limit": limit}


def run_seconds(epochs: int, first_epoch: float, later_epoch: float, validation: float) -> float:
    """The first epoch decodes every image. Saves take at most `TIME_SHARE` of the time."""
    return (first_epoch + (epochs - 1) * later_epoch + epochs * validation) / (1 - TIME_SHARE)
