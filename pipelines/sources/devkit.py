"""The ILSVRC development kit's `meta.mat`, which gives each class a number, a wnid and a name."""

import io
from typing import NamedTuple

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.files import File


class Devkit(NamedTuple):
    meta: File
    edition: str
    """Such as "ILSVRC2012"."""
    wnids: dict[int, str]
    """By the devkit's own numbers, which start at 1 and are not in the order of the wnids."""
    names: dict[str, str]


def read_devkit(meta: File) -> Devkit:
    from scipy.io import loadmat  # slow to import, and few sources need it

    data = meta.read()
    try:
        synsets = loadmat(io.BytesIO(data), squeeze_me=True, variable_names=["synsets"])["synsets"]
        [number] = (field for field in synsets.dtype.names if field.endswith("_ID"))
        leaves = [row for row in synsets if row["num_children"] == 0]
        wnids = {int(row[number]): str(row["WNID"]) for row in leaves}
        names = {str(row["WNID"]): str(row["words"]) for row in leaves}
    except Exception as error:  # SciPy raises many kinds
        raise AlexNetError(f"{meta} is damaged or is not a devkit's ({error}). Download it again.") from error
    return Devkit(meta, number.removesuffix("_ID"), wnids, names)
