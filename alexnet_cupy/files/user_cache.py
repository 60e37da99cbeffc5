"""Where downloads and other files that can be made again are kept."""

from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(name: str) -> Path:
    return user_cache_path("alexnet-cupy") / name
