"""AlexNet (Krizhevsky, Sutskever and Hinton, 2012) in CuPy, with no deep-learning framework.

The public Python interface is `__all__` here and in `alexnet_cupy.pipelines`. Every other module is internal.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from alexnet_cupy.errors import AlexNetError

if TYPE_CHECKING:
    from alexnet_cupy.pipelines.api import train
    from alexnet_cupy.pipelines.model import Model, load

__all__ = ["AlexNetError", "Model", "load", "train"]

# `cli` and `pipelines` are links to the folders beside this one. Git on Windows checks links out as text files.
if Path(__file__).with_name("pipelines").is_file():
    __path__.append(str(Path(__file__).parents[1]))


def __getattr__(name: str) -> object:
    """On first use, so that the command line's `--help` need not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"alexnet_cupy.pipelines.{'api' if name == 'train' else 'model'}"), name)


def __dir__() -> list[str]:
    """For a notebook's completion."""
    return sorted({*globals(), *__all__})
