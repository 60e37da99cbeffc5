"""Gives the runs of an arm, after training and scoring whatever the results folder still lacks."""

import json
import sys
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from tomllib import loads

import h5py

from alexnet_cupy.figures.filters import colour_shares
from alexnet_cupy.pipelines import open_split
from experiments.arms import Arm
from experiments.few_images import prepare_few_images
from experiments.runs import Run, add_score, history, read_scores, run_command, start_training

CIFAR_10 = (50_000, 32, 10)
_EVALUATIONS = {"test": ("test", 1), "train": ("train", 1), "ten_crops": ("test", 10)}


@dataclass(frozen=True)
class Lab:
    results: Path
    cifar: Path
    device_flags: tuple[str, ...] = ()

    def runs(self, arm: Arm) -> list[Run]:
        return [self.run(arm, seed) for seed in arm.seeds]

    def run(self, arm: Arm, seed: int) -> Run:
        folder = self.results / f"{arm.folder}-{seed}"
        if len(history(folder)) < arm.epochs:
            self._train(arm, seed, folder)
        for name in arm.scores:
            if name not in read_scores(folder):
                score = _colour_by_epoch(folder) if name == "colour" else self._error(arm, [folder], name)
                add_score(folder, name, score)
        return Run(folder)

    def ensemble_error(self, arm: Arm) -> float:
        members, folder = [run.folder for run in self.runs(arm)], self.results / "ensemble"
        if "ten_crops" not in read_scores(folder):
            add_score(folder, "ten_crops", self._error(arm, members, "ten_crops"))
        return float(read_scores(folder)["ten_crops"])

    def data(self, few_images: bool = False) -> Path:
        if not self.cifar.exists():
            sys.exit(f"There is no {self.cifar}. Run `alexnet-cupy prepare --download cifar10 --out {self.cifar}`.")
        training = open_split(self.cifar, "train")
        if (found := (len(training), training.size, len(training.classes))) != CIFAR_10:
            describe = "{:,} training images of {} pixels in {} classes".format
            sys.exit(f"{self.cifar} has {describe(*found)}, but CIFAR-10 has {describe(*CIFAR_10)}.")
        if not few_images:
            return self.cifar
        if not (few := self.results / "few-images").exists():
            few.parent.mkdir(parents=True, exist_ok=True)
            prepare_few_images(self.cifar, few)
        return few

    def _train(self, arm: Arm, seed: int, folder: Path) -> None:
        data, text = self.data(arm.on_few_images), arm.model_text()
        model = folder.with_name(f"{folder.name}.toml")
        model.parent.mkdir(parents=True, exist_ok=True)
        model.write_text(text, "utf-8")
        steps = arm.epochs * ceil(len(open_split(data, "train")) / loads(text)["training"].get("batch_size", 128))
        flags = ("--data", data, "--model", model, "--seed", seed, "--steps", steps, *arm.flags, *self.device_flags)
        if start_training(folder, *flags).wait():
            sys.exit(f"{folder} did not finish.")

    def _error(self, arm: Arm, folders: list[Path], name: str) -> float:
        split, crops = _EVALUATIONS[name]
        if split == "test" and not arm.on_few_images:
            split = "val"  # as `prepare` calls CIFAR's test images
        weights = [word for folder in folders for word in ("--weights", folder / "last.h5")]
        flags = ("--data", self.data(arm.on_few_images), "--split", split, "--crops", crops, *self.device_flags)
        return float(json.loads(run_command("eval", "--json", *weights, *flags))["top1_error"])


def _colour_by_epoch(run: Path) -> list[list[float]]:
    """Colour's share of each column's filters, from epoch 0."""
    with h5py.File(run / "filter_history.h5") as file:
        return [[round(share, 4) for share in colour_shares(filters, columns=2)] for filters in file["filters"]]
