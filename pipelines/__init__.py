"""Everything between the user's files and the network: sources, prepared sets, data loaders and the commands' work."""

from alexnet_cupy.pipelines.dataset.split import open_split

__all__ = ["open_split"]
