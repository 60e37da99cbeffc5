import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from alexnet_cupy import AlexNetError
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset import examples, packing
from tests import commands
from tests.marks import posix_only
from tests.pipelines.photos import (
    WNIDS,
    assert_labels_match_pixels,
    flat_val,
    sorted_val,
    tar,
    train_tree,
    val_table,
    write_tree,
)
from tests.pipelines.sources.test_batches import LABELS, ROWS, cifar_10

TREE = {"train": train_tree(4), "val": sorted_val()}
ARGUMENTS = ["--imagenet", "photos", "--size", "16"]


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tree(tmp_path / "photos", TREE)


def run(*arguments):
    return commands.run("prepare", *arguments)


def test_the_defaults():
    result = run("--imagenet", "photos")
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "Layout: class folders.",
        "Prepared prepared: 12 train, 6 val images of 256x256 in 3 classes.",
        f"Classes: {WNIDS[0]} (6), {WNIDS[1]} (6), {WNIDS[2]} (6). The smallest is as large as the largest.",
    ]
    assert open_split("prepared", "val").image(0).shape == (256, 256, 3)


def test_the_label_file_and_skipped_files_are_named(tmp_path):
    tree = {"train": train_tree(), f"train/{WNIDS[0]}/bad.jpg": b"x", "val": flat_val()}
    write_tree(tmp_path, {"flat": tree, "mine.csv": val_table(lambda name, c: f"{name};{WNIDS[c]}")})
    result = run("--imagenet", "flat", "--labels", "mine.csv", "--size", "8", "--out", "a/b", "--workers", "1")
    assert result.exit_code == 0
    assert "mine.csv" in result.stdout
    assert f"Skipped 1 unreadable file(s); {Path('a/b/skipped.csv')}" in result.stderr
    assert_labels_match_pixels("a/b", "val", 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--imagenet", "nowhere\x1b"], "no folder nowhere\\x1b"),
        (["--imagenet", f"photos/train/{WNIDS[0]}/{WNIDS[0]}_0.JPEG"], "not a folder"),
        ([*ARGUMENTS, "--size", "100000"], "from 8 to 1024"),
        ([*ARGUMENTS, "--val-fraction", "10"], "between 0 and 1"),
        ([*ARGUMENTS, "--val-fraction", "nan"], "between 0 and 1"),
        ([*ARGUMENTS, "--labels", "a.csv"], "no file a.csv"),
        ([*ARGUMENTS, "--labels", "val.csv", "--val-fraction", "0.1"], "Give one"),
        ([*ARGUMENTS, "--class-depth", "2"], "no class folders at that depth"),
        ([*ARGUMENTS, "--group-by", "farm"], "has a column 'farm'"),
        ([*ARGUMENTS, "--label-column", "kind"], "No table in photos"),
        ([*ARGUMENTS, "--out", f"photos/train/{WNIDS[0]}/{WNIDS[0]}_0.JPEG"], "Cannot write to"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, tmp_path):
    write_tree(tmp_path, {"val.csv": val_table("{},{}".format)})
    result = run(*arguments)
    assert result.exit_code == 1
    [line] = result.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("arguments", [[], [*ARGUMENTS, "--download", "imagenette"]])
def test_exactly_one_source_is_needed(arguments, server):
    result = run(*arguments)
    assert result.exit_code == 2
    assert "either --imagenet DIR or --download" in result.stderr


def start(fault):
    """The command in a process of its own, with small shards and two workers, after running `fault`."""
    script = f"""
import os, signal, sys, threading
from alexnet_cupy.cli.main import main
from alexnet_cupy.pipelines.dataset import packing
packing.IMAGES_PER_SHARD, packing.IMAGES_WORTH_A_WORKER = 5, 1
{fault}
main()
"""
    command = [sys.executable, "-c", script, "prepare", *ARGUMENTS, "--workers", "2"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def assert_a_rerun_finishes(reused, tmp_path, monkeypatch):
    with pytest.raises(AlexNetError, match=r"unfinished|no prepared set"):
        open_split("prepared", "train")
    monkeypatch.setattr(packing, "IMAGES_PER_SHARD", 5)
    assert run(*ARGUMENTS).stderr == (f"Kept the work of an earlier run on {reused} files.\n" if reused else "")
    run(*ARGUMENTS, "--out", "uninterrupted")
    made, expected = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("prepared", "uninterrupted")
    )
    assert made == expected


@pytest.mark.parametrize(("file", "reused"), [("train-00002.h5", 10), ("index.h5", 18)])
def test_killed_while_writing_it_continues_and_leaves_no_worker(file, reused, tmp_path, monkeypatch):
    command = start(f"""
def hang(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("{file}"):
        print("writing", flush=True)
        threading.Event().wait()
sys.addaudithook(hang)
""")
    assert "writing\n" in command.stdout
    workers = psutil.Process(command.pid).children()
    assert len(workers) >= 2 or file == "index.h5"
    command.kill()
    command.communicate(timeout=120)  # the pipes stay open for as long as any worker lives
    assert_a_rerun_finishes(reused, tmp_path, monkeypatch)


@posix_only
def test_a_full_disk_is_reported_by_name(tmp_path, monkeypatch):
    command = start("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))")
    [line] = command.communicate(timeout=120)[1].splitlines()
    assert command.returncode == 1
    assert "Cannot write prepared/train-00000.h5" in line
    assert_a_rerun_finishes(0, tmp_path, monkeypatch)


def test_ctrl_c_while_the_workers_start(tmp_path):
    """A spawned worker imports the main script before all else, and here waits there for the terminal's Ctrl-C."""
    (script := tmp_path / "command.py").write_text("""
import os, signal, threading, time
from alexnet_cupy.cli.main import main
from alexnet_cupy.pipelines.dataset import packing
packing.IMAGES_WORTH_A_WORKER = 1
signal.signal(signal.SIGINT, signal.default_int_handler)  # even if the tests run in the background
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
def press():
    wait_for("starting")
    os.kill(0, getattr(signal, "CTRL_C_EVENT", signal.SIGINT))
    os.mkdir("pressed")
if __name__ == "__main__":
    threading.Thread(target=press, daemon=True).start()
    main()
else:
    os.makedirs("starting", exist_ok=True)
    wait_for("pressed")
""")
    command = [sys.executable, script, "prepare", *ARGUMENTS, "--workers", "2"]
    alone = {"creationflags": subprocess.CREATE_NO_WINDOW} if sys.platform == "win32" else {"start_new_session": True}
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **alone)
    assert (result.returncode, result.stderr.split()) == (1, ["Aborted!"])


def test_a_worker_that_dies_ends_the_command():
    command = start("""
import functools
from alexnet_cupy.pipelines.dataset import workers
workers._start_worker = functools.partial(os._exit, 9)
""")
    assert "A worker process died" in command.communicate(timeout=120)[1]
    assert command.returncode == 1


@pytest.fixture
def hosted(server, monkeypatch):
    """Stands in for the data sets' hosts. Gives Imagenette's archive."""
    imagenette = tar({"imagenette2-320": TREE | {"noisy_imagenette.csv": "path,noisy_labels_0"}}, "gz")
    unseen = np.column_stack([np.uint8(LABELS), 255 - ROWS]).tobytes()  # `train` refuses to test on what it learns
    cifar = tar({"cifar-10-batches-bin": cifar_10("bin") | {"test_batch.bin": unseen}}, "gz")
    archives = {"imagenette": ("imagenette.tgz", imagenette), "cifar10": ("cifar-10-binary.tar.gz", cifar)}
    for name, (file, archive) in archives.items():
        monkeypatch.setitem(examples.DOWNLOADS, name, server.offer(file, archive))
    return server.folder / "imagenette.tgz"


def test_imagenette_is_downloaded_once(hosted):
    assert run("--download", "imagenette", "--size", "8").exit_code == 0
    assert_labels_match_pixels("prepared", "val", 6)
    assert open_split("prepared", "val").class_names[0] == "tench"
    hosted.unlink()
    assert run("--download", "imagenette", "--size", "8").exit_code == 0


def test_cifar_10_is_downloaded_and_keeps_its_size(hosted):
    assert "15 train, 3 val images of 32x32" in run("--download", "cifar10").stdout
    assert_labels_match_pixels("prepared", "train", 15)


@pytest.mark.parametrize(
    ("spoil", "message"), [(os.unlink, "Cannot download"), (lambda path: os.truncate(path, 99), "fails its checksum")]
)
def test_a_failed_download_keeps_nothing(spoil, message, hosted, user_cache):
    spoil(hosted)
    result = run("--download", "imagenette")
    assert result.exit_code == 1
    assert message in result.stderr.splitlines()[-1]
    assert all(path.suffix == ".lock" for path in (user_cache / "imagenette").iterdir())
    assert f"save it as {user_cache / 'imagenette/imagenette.tgz'}" in result.stderr
