"""What other commands find in a run folder: its weights, and where its data is.

Weights and runs get shared, and a path may be private. So the path is relative, and in a file of its own.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.files.locking import FolderLock
from alexnet_cupy.files.outputs import is_same_place, require_replaceable

DATA_PATH = "data-path.json"
DEFAULT_DATA = Path("prepared")


def best_weights(run: Path) -> Path:
    for name in ("best.h5", "last.h5"):
        if (run / name).exists():
            return run / name
    raise AlexNetError(
        f"There is no {run}/best.h5 or {run}/last.h5. Run `alexnet-cupy train` or `alexnet-cupy adapt`, "
        "or give --weights: a file, a run folder, or caffe."
    )


def remember_data(data: Path, lock: FolderLock) -> None:
    """The path from the run holds if the two move together, and the path as it was typed if only the run moves.

    From another folder, that path may lead to other data. The inode tells.
    """
    run = lock.locate()
    paths: dict[str, object] = {"from_run": os.path.relpath(data.parent.resolve() / data.name, run.resolve())}
    paths |= {} if data.is_absolute() else {"as_typed": str(data), "inode": data.stat().st_ino}
    require_replaceable(run / DATA_PATH, "--run")
    with replacing(run / DATA_PATH, lock) as file:
        file.write(f"{json.dumps(paths)}\n".encode())


def data_of(runs: Sequence[Path]) -> Path:
    """Returns the default of `--data`: what these runs learnt from, if that is one place. Else it is `prepared`."""
    places = list(dict.fromkeys(_remembered(run) for run in runs if (run / DATA_PATH).exists()))
    if places and places[0].exists() and all(is_same_place(place, places[0]) for place in places):
        return places[0]
    if places and not DEFAULT_DATA.exists():
        if places[1:]:
            raise AlexNetError(f"These runs learnt from {' and '.join(map(str, places))}. Choose one with --data.")
        raise AlexNetError(f"The run's data is not at {places[0]}, so one of the two has moved. Give --data.")
    return DEFAULT_DATA


def _remembered(run: Path) -> Path:
    try:
        paths = json.loads((run / DATA_PATH).read_bytes())
        place = Path(os.path.normpath(run.resolve() / paths["from_run"]))
        with suppress(OSError, KeyError):
            if (typed := Path(paths["as_typed"])).stat().st_ino == paths["inode"]:
                return typed
    except (ValueError, KeyError, TypeError) as error:
        raise AlexNetError(f"{run / DATA_PATH} is damaged. Give --data, or delete that file.") from error
    return place.relative_to(Path.cwd()) if place.is_relative_to(Path.cwd()) else place
