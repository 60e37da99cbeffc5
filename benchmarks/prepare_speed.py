"""How `prepare` compares with a plain Pillow loop, and how it grows with the number of images.

python -m benchmarks.prepare_speed race PHOTOS [--images 3000] [--workers 2] [--rounds 5]
python -m benchmarks.prepare_speed scale 13000 130000 [--workers 2] [--zip]
"""

import argparse
import io
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from itertools import cycle, product
from pathlib import Path
from random import Random

from PIL import Image, ImageChops

PREPARE = [sys.executable, "-c", "from alexnet_cupy.cli.main import main; main()", "prepare"]
PLAIN = [sys.executable, "-m", "benchmarks.prepare_speed", "plain"]
WNIDS = [f"n{number:08}" for number in range(1000)]


def plain_loop(source: Path, out: Path, workers: int) -> None:
    """The same squares at the same quality, with no statistics, checksums or syncing."""
    out.mkdir()
    jobs = [(path, out / f"{i}.jpg") for i, path in enumerate(source.rglob("*.jpg"))]
    with multiprocessing.Pool(workers) as pool:
        pool.starmap(_open_resize_save, jobs, chunksize=32)


def _open_resize_save(path: Path, target: Path) -> None:
    image = Image.open(path).convert("RGB")
    width, height = (round(side * 256 / min(image.size)) for side in image.size)
    left, top = (width - 256) // 2, (height - 256) // 2
    image = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 256, top + 256))
    image.save(target, quality=90, subsampling="4:4:4")


def race(photos: Path, images: int, workers: int, rounds: int, scratch: Path) -> None:
    """Whole commands, start-up included, taking turns so that both meet the same load."""
    source, out = scratch / "source", scratch / "out"
    paths = sorted(path for path in photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    random = Random(0)
    for i, path in zip(range(images), cycle(paths)):
        folder = source / ("val" if i % 27 == 0 else "train") / str(i % 10)  # ImageNet's proportions
        folder.mkdir(parents=True, exist_ok=True)
        if i < len(paths):
            shutil.copy(path, folder / f"{i}.jpg")
        else:  # rolled, or it would be dropped as a copy
            photo = Image.open(path).convert("RGB")
            ImageChops.offset(photo, *map(random.randrange, photo.size)).save(folder / f"{i}.jpg", quality=95)
    commands = {
        "prepare": [*PREPARE, f"--imagenet={source}", f"--out={out}", f"--workers={workers}"],
        "plain loop": [*PLAIN, str(source), str(out), f"--workers={workers}"],
    }
    times: dict[str, list[tuple[float, float, float]]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            times[name].append(_measure(command))
            shutil.rmtree(out)
    for name, runs in times.items():
        wall, cpu, memory = (statistics.median(column) for column in zip(*runs, strict=True))
        print(f"{name:10}  {wall:6.1f} s  {cpu:6.1f} CPU s  {images / wall:6.0f} images/s  {memory:4.0f} MB")


def scale(counts: list[int], workers: int, archive: Path) -> None:
    """Tiny, distinct images in 1,000 classes, so that only the bookkeeping and the search for copies count."""
    for count in counts:
        # In a process of its own, since a child's peak memory starts at its parent's.
        with multiprocessing.Pool(1) as pool:
            pool.apply(_write_zip if archive.suffix == ".zip" else _write_tars, (archive, count))
        out = archive.with_name(str(count))
        wall, cpu, memory = _measure(
            [*PREPARE, f"--imagenet={archive}", f"--out={out}", "--size=8", f"--workers={workers}"]
        )
        print(f"{count:9,} images  {wall:6.1f} s  {cpu:6.1f} CPU s  {memory:4.0f} MB", end="")
        print(f"  opens in {_seconds_to_open(out):.2f} s")


def _write_tars(path: Path, count: int) -> None:
    """A tar of tars, as ImageNet comes."""
    with tarfile.open(path, "w") as outer:
        for wnid in WNIDS:
            members = io.BytesIO()
            with tarfile.open(fileobj=members, mode="w") as inner:
                for i in range(count // len(WNIDS)):
                    _add(inner, f"{wnid}_{i}.JPEG", _noise(wnid, i))
            _add(outer, f"{wnid}.tar", members.getvalue())


def _write_zip(path: Path, count: int) -> None:
    """With Kaggle's paths, and its share of other members: 2 million in all for ImageNet's 1.3."""
    with zipfile.ZipFile(path, "w") as archive:
        for wnid, i in product(WNIDS, range(count // len(WNIDS))):
            archive.writestr(f"ILSVRC/Data/CLS-LOC/train/{wnid}/{wnid}_{i}.JPEG", _noise(wnid, i))
            if i % 20 < 9:
                archive.writestr(f"ILSVRC/Annotations/CLS-LOC/train/{wnid}/{wnid}_{i}.xml", "")
            if i % 9 == 0:
                archive.writestr(f"ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_{wnid[-3:]}{i:05}.JPEG", "")


def _noise(wnid: str, number: int) -> bytes:
    Image.frombytes("RGB", (8, 8), Random(f"{wnid}{number}").randbytes(192)).save(
        jpeg := io.BytesIO(), "JPEG", optimize=True
    )
    return jpeg.getvalue()


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    tar.addfile(info, io.BytesIO(data))


def _seconds_to_open(folder: Path) -> float:
    from alexnet_cupy.pipelines import open_split  # not at the top, where the plain loop would pay for it

    start = time.perf_counter()
    open_split(folder, "train")
    return time.perf_counter() - start


def _measure(command: list[str]) -> tuple[float, float, float]:
    """Seconds, CPU seconds of all its processes, and the peak megabytes of the largest (on Linux)."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"{command} failed.")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["race", "scale", "plain"])
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--images", type=int, default=3000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--zip", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.mode == "race":
            race(Path(options.inputs[0]), options.images, options.workers, options.rounds, Path(scratch))
        elif options.mode == "scale":
            archive = Path(scratch, "imagenet.zip" if options.zip else "train.tar")
            scale([int(count) for count in options.inputs], options.workers, archive)
        else:
            plain_loop(Path(options.inputs[0]), Path(options.inputs[1]), options.workers)


if __name__ == "__main__":
    main()
