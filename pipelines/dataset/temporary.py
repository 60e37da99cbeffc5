"""Private folders for temporary sets. A set that was kept would outlive its photos, and might no longer match them."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from alexnet_cupy import system
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.download import cache_folder
from alexnet_cupy.files.locking import LOCK_NAME


@contextmanager
def private_folder(name: str) -> Iterator[Path]:
    """Yields a folder in the cache. Processes that give the same name share it, and the last of them removes it."""
    home = cache_folder("copies")
    with ExitStack() as stack:
        stack.callback(remove_unused_sets)
        try:
            home.mkdir(0o700, parents=True, exist_ok=True)
            home.chmod(0o700)
            with FileLock(home / LOCK_NAME):
                (home / name).mkdir(0o700, exist_ok=True)
                system.mark_in_use(stack.enter_context((home / name / ".users").open("a+b")))
        except OSError as error:
            raise AlexNetError(
                f"Cannot write to the cache in {home}: {error.strerror}. "
                f"Set {system.CACHE_VARIABLE}, or run `prepare` yourself."
            ) from error
        yield home / name


@contextmanager
def one_at_a_time(folder: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    with ExitStack() as stack:
        while True:
            with suppress(Timeout):
                stack.enter_context(FileLock(folder / ".turn", timeout=0.2))
                break
            while_waiting()
        yield


def remove_unused_sets() -> None:
    """Removes the sets whose `.users` no process is using, including those of commands that were killed."""
    if (home := cache_folder("copies")).exists():
        with suppress(OSError), FileLock(home / LOCK_NAME):
            for folder in filter(Path.is_dir, home.iterdir()):
                with suppress(OSError):
                    with suppress(FileNotFoundError):
                        system.remove_unless_in_use(folder / ".users")
                    shutil.rmtree(folder)
