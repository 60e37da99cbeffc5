"""`RunFolder`: which weights a folder stands for, and where its data is.

Weights and runs get shared, and a path may be private. So the path is relative, and in a file of its own.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.files.locking import FolderLock
from alexnet_cupy.files.outputs import is_same_place, require_replaceable

DATA_PATH, EPOCHS = "data-path.json", "epochs"
DEFAULT_DATA = Path("prepared")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def kept_epochs(self) -> dict[int, Path]:
        """Returns the files of `--keep-epochs`, in order."""
        files = (path for path in (self.path / EPOCHS).glob("*.h5") if re.fullmatch("0|[1-9][0-9]*", path.stem))
        return dict(sorted((int(path.stem), path) for path in files))

    def files(self) -> list[Path]:
        """Returns its weights files, the one that it stands for first."""
        return [self.path / name for name in ("best.h5", "last.h5", "previous.h5") if (self.path / name).exists()]

    def newest_first(self) -> list[Path]:
        return sorted(self.files(), key=lambda path: path.name == "best.h5")

    def timeline(self) -> list[Path]:
        """Returns its kept epochs and its newest weights, by step. The best ones would hide that a net has died."""
        files = *self.kept_epochs().values(), self.newest_first()[0]
        by_step = {read_weights(path, with_weights=False).step: path for path in files}
        return [by_step[step] for step in sorted(by_step)]

    def weights(self) -> Path:
        if not (files := self.files()):
            raise AlexNetError(
                f"There is no {self.path / 'best.h5'} or {self.path / 'last.h5'}. Run `alexnet-cupy train` or "
                "`alexnet-cupy adapt`, or give --weights: a file, a run folder, or caffe."
            )
        return files[0]

    def progress(self) -> WeightsFile | None:
        """Returns the header of the newest checkpoint that can be read, or else that of `best.h5`."""
        for path in self.newest_first():
            with suppress(AlexNetError):
                return read_weights(path, with_weights=False)
        return None

    def data(self) -> Path:
        try:
            paths = self._remembered()
            place = Path(os.path.normpath(self.path.resolve() / paths["from_run"]))
            with suppress(OSError, KeyError):
                if (typed := Path(paths["as_typed"])).stat().st_ino == paths["inode"]:
                    return typed
        except (KeyError, TypeError) as error:
            raise AlexNetError(f"{self.path / DATA_PATH} is damaged. Give --data, or delete that file.") from error
        return place.relative_to(Path.cwd()) if place.is_relative_to(Path.cwd()) else place

    def photos(self) -> dict[str, int]:
        """Returns a hash for the path of each photo that the run began with, if it has recorded them."""
        return dict(self._remembered().get("photos", {}))

    def _remembered(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / DATA_PATH).read_bytes()))
        return {}


def remember_data(data: Path, lock: FolderLock, photos: Mapping[str, int] | None = None) -> None:
    """The path from the run holds if the two move together, and the path as it was typed if only the run moves.

    From another folder, that path may lead to other data. The inode tells.
    """
    run = lock.locate()
    place = data.parent.resolve() / data.name
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        place = Path(os.path.relpath(place, run.resolve()))
    paths: dict[str, object] = {"from_run": place.as_posix()}
    paths |= {} if data.anchor else {"as_typed": data.as_posix(), "inode": data.stat().st_ino}
    paths |= {"photos": photos} if photos else {}
    require_replaceable(run / DATA_PATH, "--run")
    with replacing(run / DATA_PATH, lock) as file:
        file.write(f"{json.dumps(paths)}\n".encode())


def data_of(runs: Sequence[Path]) -> Path:
    """Returns the default of `--data`: what these runs learnt from, if that is one place. Else it is `prepared`."""
    places = list(dict.fromkeys(RunFolder(run).data() for run in runs if (run / DATA_PATH).exists()))
    if places and places[0].exists() and all(is_same_place(place, places[0]) for place in places):
        return places[0]
    if places and not DEFAULT_DATA.exists():
        if places[1:]:
            raise AlexNetError(f"These runs learnt from {' and '.join(map(str, places))}. Choose one with --data.")
        raise AlexNetError(f"The run's data is not at {places[0]}, so one of the two has moved. Give --data.")
    return DEFAULT_DATA
