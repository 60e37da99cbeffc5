"""`prepare --raw`: decodes a finished set's shards, one at a time, so that it can continue if interrupted."""

import shutil
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.filesize import decimal

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.feeds.pillow_feed import decoder
from alexnet_cupy.pipelines.feeds.pixel_feed import in_chunks
from alexnet_cupy.pipelines.feeds.read_ahead import read_ahead
from alexnet_cupy.pipelines.prepared import raw
from alexnet_cupy.pipelines.prepared.split import Split, open_split
from alexnet_cupy.progress import ShowProgress

CHUNK_BYTES = 32 << 20


def require_room(out: Path, images_by_shard: Mapping[Path, int], size: int) -> str:
    """Returns a line that says how much the raw pixels take."""
    image_bytes, free = size * size * 3, shutil.disk_usage(out).free
    missing = sum(images for path, images in images_by_shard.items() if not raw.raw_path(path).exists())
    if (needed := missing * image_bytes) > free:
        raise AlexNetError(
            f"The raw pixels need {decimal(needed)}, and the disk of {out} has {decimal(free)} free. "
            "Make room, or leave out --raw."
        )
    return f"The raw pixels take {decimal(sum(images_by_shard.values()) * image_bytes)}; {decimal(free)} are free."


def unpack(out: Path, workers: int, show_progress: ShowProgress, announce: Callable[[str], None]) -> None:
    """The caller holds the folder's lock."""
    splits = [open_split(out, name) for name in raw.SPLITS]
    images = {shard.path: len(shard.table.labels) for split in splits for shard in split.shards}
    announce(require_room(out, images, splits[0].size))
    done, total = 0, sum(images.values())

    def decoded(split: Split, rows: range) -> Generator[NDArray[np.uint8], None, None]:
        chunk = max(CHUNK_BYTES // (split.size**2 * 3), 1)
        with closing(read_ahead(in_chunks(decoder(split, threads), rows, split.size, chunk))) as chunks:
            for number, pixels in enumerate(chunks):
                show_progress(done + number * chunk + len(pixels), total, "raw pixels")
                yield pixels

    with ThreadPoolExecutor(workers, "alexnet-decode") as threads:
        for split in splits:
            for number, shard in enumerate(split.shards):
                if raw.raw_path(shard.path).exists():
                    raw.open_raw(shard, split.size)  # a file that is not ours is refused, never replaced
                else:
                    with closing(decoded(split, split.rows_of(number))) as chunks:
                        raw.write_raw(shard, split.size, chunks)
                done += images[shard.path]
