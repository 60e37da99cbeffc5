"""From the user's files to batches."""

from alexnet_cupy.pipelines.dataset.split import open_split

__all__ = ["open_split"]
