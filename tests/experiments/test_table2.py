import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from alexnet_cupy import load
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.published import IMAGENET
from experiments import runs, table2
from experiments.__main__ import main
from tests.commands import ROOT, assert_same_run, succeed, train_words
from tests.nets import TINY_FILE


def test_five_nets_on_two_gpus_stopped_on_the_way(gpus, tiny_set, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    shutil.copytree(tiny_set.parent / "photos", "imagenet")
    for split in ("train", "val"):
        for folder, line in zip(sorted(Path("imagenet", split).iterdir()), IMAGENET.open(), strict=False):
            folder.rename(folder.with_name(line[:9]))
    succeed("prepare", "--imagenet", "imagenet", "--size", 28)
    faults = {"seed-1": {"stops_parent_at": ("step", 7)}}

    def with_faults(run, *flags):
        command = (sys.executable, "-m", "tests.training.faulty")
        monkeypatch.setattr(runs, "_COMMAND", (*command, json.dumps(faults.pop(run.name, {}))))
        return runs.start_training(run, *flags)

    monkeypatch.setattr(table2, "start_training", with_faults)
    flags = ["--gpus", *map(str, gpus), "--epochs", "3", "--loader", "pillow"]
    words = ["table2", "--data", "prepared", "--model", str(TINY_FILE), *flags]
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code == 128 + signal.SIGTERM
    first, second = (read_weights(run / "last.h5").step for run in sorted(Path("table2").iterdir()))
    assert (first, 7 <= second < 15) == (15, True)
    assert "|" not in capfd.readouterr().out

    main(words)
    table, log = capfd.readouterr()
    assert ("already reached step 15" in log, f"Continuing from step {second}" in log) == (True, True)
    succeed(*train_words("prepared", "whole", "--seed", 1, *flags))
    assert_same_run(Path("table2/seed-1"), Path("whole"))

    files, val = sorted(Path("table2").glob("*/last.h5")), open_split("prepared", "val")
    settings = [read_weights(file).settings for file in files]
    assert [(own.seed, own.devices) for own in settings] == [(n, "GPU {} and GPU {}".format(*gpus)) for n in range(5)]
    probabilities = [load(file, "cpu").predict(list(map(val.image, range(16))), crops=10) for file in files]
    ranks = np.argsort(-np.array([*probabilities, np.mean(probabilities, axis=0)]), axis=2)
    top1, top5 = (100 * (ranks[..., :top] != val.labels[:, None]).all(axis=2).mean(axis=1) for top in (1, 5))
    alone = " | ".join(f"{errors[:5].mean():.1f} ± {errors[:5].std(ddof=1):.1f}" for errors in (top1, top5))
    assert f"| 1 net | 40.7 | 18.2 | {alone} |\n| 5 nets | 38.1 | 16.4 | {top1[5]:.1f} | {top5[5]:.1f} |" in table
    assert "3 epoch(s) of 40 images, with ten crops of 16 validation images" in table
    assert "50,000 validation images, and ours are not" in table


def test_bad_input(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for words, cause in ((["--seed=3"], "its own --seed"), (["--cpu"], "no prepared set in prepared")):
        with pytest.raises(SystemExit) as stop:
            main(["table2", *words])
        assert (bool(stop.value.code), cause in capfd.readouterr().err) == (True, True)
    assert not list(tmp_path.iterdir())
