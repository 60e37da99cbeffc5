"""How often the printed 95% interval holds the error on fresh photos, for data with each kind of related photos.

python -m benchmarks.intervals PHOTOS [--weights caffe] [--samples 20] [--kinds plain videos]

PHOTOS has a folder for each class, with 200 photos or more, such as Imagenette's `train`. Each sample draws its photos
and its fresh ones from there, runs the commands as a user would, and reads the first interval that the last one prints.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean

import numpy as np
from click.testing import CliRunner
from PIL import Image, ImageEnhance, ImageOps

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.cli.main import main as command_line
from alexnet_cupy.interchange.pretrained import locate

FRESH = 400
ERROR, INTERVAL = re.compile(r"error ([\d.]+)%"), re.compile(r"([\d.]+)% to ([\d.]+)%")
View = Callable[[Image.Image], Image.Image]


class Sample:
    """Draws photos without replacement, and saves them in the current folder."""

    def __init__(self, photos: Path, weights: str, seed: int) -> None:
        self.weights, self.seed, self.random = weights, seed, Random(seed)
        folders = sorted(folder for folder in photos.iterdir() if folder.is_dir())
        self.unused = {f"class{number}": sorted(folder.iterdir()) for number, folder in enumerate(folders)}
        for paths in self.unused.values():
            self.random.shuffle(paths)

    def draw(self, count: int) -> Iterator[tuple[str, int, Image.Image]]:
        for label, paths in self.unused.items():
            for number in range(count):
                yield label, number, Image.open(paths.pop()).convert("RGB")

    def name(self) -> str:
        return f"{self.random.getrandbits(48):012x}.jpg"

    def save_plain(self, folder: str, count: int, view: View = lambda photo: photo) -> None:
        for label, _, photo in self.draw(count):
            save(view(photo), folder, label, self.name())

    def save_fresh(self, view: View = lambda photo: photo) -> None:
        self.save_plain("fresh", FRESH // len(self.unused), view)

    def adapt(self, data: str = "photos") -> str:
        return run("adapt", "--data", data, "--weights", self.weights)


def save(photo: Image.Image, *parts: str, quality: int = 90) -> None:
    Path(*parts[:-1]).mkdir(parents=True, exist_ok=True)
    photo.save(Path(*parts), quality=quality)


def run(*words: object) -> str:
    result = CliRunner().invoke(command_line, list(map(str, words)), catch_exceptions=False)
    if result.exit_code:
        raise SystemExit(result.output)
    return result.stdout


def plain(sample: Sample) -> str:
    sample.save_plain("photos", 15)
    sample.save_fresh()
    return sample.adapt()


def augmented(sample: Sample) -> str:
    """Four tilted, cropped, relit and perhaps mirrored copies of each photo, with the names that Keras gives."""

    def view(photo: Image.Image) -> Image.Image:
        random = sample.random
        tilted = photo.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR)
        left, top, side = random.uniform(0.03, 0.12), random.uniform(0.03, 0.12), 0.85
        cropped = tilted.crop(tuple(round(photo.width * at) for at in (left, top, left + side, top + side)))
        relit = ImageEnhance.Brightness(cropped).enhance(random.uniform(0.8, 1.2))
        return ImageOps.mirror(relit) if random.random() < 0.5 else relit

    for label, number, photo in sample.draw(8):
        for suffix in sample.random.sample(range(9999), 4):
            save(view(photo), "photos", label, f"aug_{number}_0_{suffix}.jpg")
    sample.save_fresh(view)
    return sample.adapt()


def mirrored(sample: Sample) -> str:
    """One mirrored copy of each photo. The names say nothing."""
    for label, _, photo in sample.draw(10):
        for copy in (photo, ImageOps.mirror(photo)):
            save(copy, "photos", label, sample.name())
    sample.save_fresh()
    return sample.adapt()


def videos(sample: Sample) -> str:
    """A folder for each video, with five frames of a pan."""

    def frame(photo: Image.Image, number: int) -> Image.Image:
        step, side = photo.width // 20, photo.width * 4 // 5
        return photo.crop((number * step, 2 * step, number * step + side, 2 * step + side))

    for label, clip, photo in sample.draw(6):
        for number in range(5):
            save(frame(photo, number), "photos", label, f"clip{clip}", f"{number}.jpg")
    sample.save_fresh(lambda photo: frame(photo, sample.random.randrange(5)))
    size = read_weights(locate(Path(sample.weights)), with_weights=False).model.input.size
    run("prepare", "--imagenet", "photos", "--layout", "{class}/*/*", "--size", size, "--workers", 1)
    return sample.adapt("prepared")


def fixed_camera(sample: Sample) -> str:
    """One scene, and six frames of each small visitor that differ only by noise. The names say nothing."""
    noise = np.random.default_rng(sample.seed)
    scene = Image.fromarray(noise.integers(0, 256, (6, 6, 3), np.uint8)).resize((256, 256))

    def frame(visitor: Image.Image) -> Image.Image:
        scene.paste(visitor.resize((56, 56)), (100, 100))
        return Image.fromarray(np.uint8((np.asarray(scene) + noise.normal(0, 2, (256, 256, 3))).clip(0, 255)))

    for label, _, photo in sample.draw(6):
        for _ in range(6):
            save(frame(photo), "photos", label, sample.name())
    sample.save_fresh(frame)
    return sample.adapt()


def copies_in_given_splits(sample: Sample, view: View) -> str:
    """Half of `train` is in `val` too, and is all that `val` holds."""
    for label, number, photo in sample.draw(16):
        save(photo, "photos", "train", label, sample.name())
        if number % 2:
            save(view(photo), "photos", "val", label, sample.name())
    sample.save_fresh()
    sample.adapt()
    return run("eval")


def wnids(sample: Sample) -> str:
    sample.unused = {f"n{number:08}": paths for number, paths in enumerate(sample.unused.values())}
    return copies_in_given_splits(sample, lambda photo: photo.reduce(2))


def saved_again(sample: Sample) -> str:
    """`eval` is given all the photos of `adapt`, recompressed or made smaller."""
    for label, number, photo in sample.draw(20):
        save(photo, "photos", label, sample.name())
        save(photo.reduce(1 + number % 2), "again", label, sample.name(), quality=60)
    sample.save_fresh()
    sample.adapt()
    return run("eval", "--data", "again")


def best_epoch(sample: Sample, validated: int) -> str:
    """`mini` learns two classes from 20 photos each, and a few validation photos choose among 30 epochs."""
    sample.unused = dict(sample.random.sample(list(sample.unused.items()), 2))
    sample.save_plain("photos/train", 20)
    sample.save_plain("photos/val", validated // 2)
    sample.save_fresh()
    flags = ["--model", "mini", "--epochs", 30, "--batch-size", 8, "--lr", 0.003, "--seed", sample.seed]
    return run("train", "--data", "photos", "--cpu", *flags)


KINDS: dict[str, Callable[[Sample], str]] = {
    "plain": plain,
    "augmented": augmented,
    "mirrored": mirrored,
    "videos": videos,
    "fixed-camera": fixed_camera,
    "val-mirrors-train": partial(copies_in_given_splits, view=ImageOps.mirror),
    "saved-again": saved_again,
    "wnids": wnids,
    "best-of-4": partial(best_epoch, validated=4),
    "best-of-40": partial(best_epoch, validated=40),
}


def measure(kind: str, sample: Sample) -> tuple[float, float, float, float]:
    """Returns the printed error, the ends of its interval, and the error on fresh photos, in percent."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        printed = KINDS[kind](sample)
        fresh = json.loads(run("eval", "--data", "fresh", "--json"))["top1_error"]
    (error, *_), ((low, high), *_) = ERROR.findall(printed), INTERVAL.findall(printed)
    return float(error), float(low), float(high), 100 * fresh


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--weights", default="caffe")
    parser.add_argument("--samples", type=int, default=20)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    options = parser.parse_args()
    weights = str(Path(options.weights).resolve()) if Path(options.weights).exists() else options.weights
    for kind in options.kinds:
        rows = [measure(kind, Sample(options.photos.resolve(), weights, seed)) for seed in range(options.samples)]
        held = sum(low <= fresh <= high for _, low, high, fresh in rows)
        error, low, high, fresh = map(fmean, zip(*rows, strict=True))
        means = f"printed {error:4.1f}% ({low:.0f} to {high:.0f}), fresh {fresh:4.1f}%"
        print(f"{kind:17}  {means}, held in {held} of {len(rows)}", flush=True)


if __name__ == "__main__":
    main()
