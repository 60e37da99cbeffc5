"""Third parties' data, which the project does not carry. `docs/contributing/simulator.md` lists the files."""

import os
import tarfile
from pathlib import Path

import pytest

OUTSIDE_DATA = Path(os.environ.get("ALEXNET_TEST_DATA") or Path(__file__).parents[2] / "shared/data").resolve()


def require_outside(name):
    if not (OUTSIDE_DATA / name).exists():
        pytest.skip(f"needs {name} in $ALEXNET_TEST_DATA")
    return OUTSIDE_DATA / name


def unpack_outside(name, folder):
    with tarfile.open(require_outside(name)) as archive:
        archive.extractall(folder, filter="data")
    return folder
