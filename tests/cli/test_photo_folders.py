"""`--data` on a folder of photos."""

import csv
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from alexnet_cupy import load, system
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.preprocessing import Preprocessing
from alexnet_cupy.inference import retrieval
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset import packing
from alexnet_cupy.pipelines.dataset.examples import draw_photos
from alexnet_cupy.pipelines.dataset.photos import PhotoFolder
from alexnet_cupy.pipelines.sources.stores import Extent
from tests.commands import assert_same_run, before_call, refusal, run, succeed, train_words
from tests.marks import posix_only
from tests.nets import TINY, save_random_weights
from tests.pipelines.photos import encode, photo, write_tree


@pytest.fixture
def photos(tmp_path, tiny_set):
    """Five of each of `tiny_run`'s classes, named alike in each."""
    return shutil.copytree(tiny_set.parent / "photos/train", tmp_path / "photos")


def rows(path):
    with path.open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def test_training_on_photos_is_training_on_their_prepared_set(photos, tmp_path):
    inside = photos / "run"  # whose curves must not become a class
    succeed(*train_words(photos, inside, "--epochs", 2, "--steps", 4))
    succeed(*train_words(photos, inside, "--epochs", 2))
    succeed("prepare", "--imagenet", photos, "--size", 28, "--out", tmp_path / "set")
    succeed(*train_words(tmp_path / "set", tmp_path / "other", "--epochs", 2))
    assert_same_run(inside, tmp_path / "other")

    words = ["eval", "--cpu", "--weights", inside / "last.h5", "--data", photos]
    for more in ([], ["--split", "val"]):
        succeed(*words, *more, "--predictions", tmp_path / "a.csv")
        held_out = [str(photos / path) for path in open_split(tmp_path / "set", "val").paths]
        assert sorted(row["file"] for row in rows(tmp_path / "a.csv")) == sorted(held_out)


def test_eval_scores_every_photo_of_some_classes(tiny_run, tmp_path):
    draw_photos(tmp_path, 40, train=5, val=0)
    photos = tmp_path / "train"
    for folder in sorted(photos.iterdir())[:-3]:
        shutil.rmtree(folder)
    files, model = sorted(photos.glob("*/*")), load(tiny_run / "last.h5", "cpu")
    words = ["eval", "--cpu", "--weights", tiny_run / "last.h5", "--data", photos, "--json"]
    report = json.loads(succeed(*words, "--predictions", tmp_path / "a.csv", "--per-class", tmp_path / "b.csv").stdout)

    predictions, classes = [model.classes[n] for n in model.predict(files).argmax(axis=1)], model.classes[-3:]
    expected = [(str(file), file.parent.name, top) for file, top in zip(files, predictions, strict=True)]
    assert [(row["file"], row["label"], row["guess1"]) for row in rows(tmp_path / "a.csv")] == expected
    assert set(predictions) - set(classes)  # or a prediction among the three alone would pass
    assert (report["images"], report["split"]) == (15, "all")
    assert report["top1_error"] == sum(label != top for _, label, top in expected) / 15
    assert [row["class"] for row in rows(tmp_path / "b.csv")] == classes

    write_tree(photos, {"yak/0.jpg": photo(0)})
    assert "the weights lack yak" in refusal(*words)


@pytest.mark.parametrize("split", [[], ["--split", "val"]], ids=["all", "held out"])
@pytest.mark.parametrize("resize", ["shorter-side", "squash"])
def test_eval_scores_the_very_pixels_that_predict_does(resize, split, tmp_path):
    """At this size a prepared set holds JPEGs, which would blur the noise."""
    model = TINY.model_copy(update={"input": TINY.input.model_copy(update={"size": 40, "resize": resize})})
    save_random_weights(tmp_path / "net.h5", model, ["a", "b"])
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 40, 50, 3), np.uint8)):
        write_tree(tmp_path, {f"p/{'ab'[number % 2]}/{number}.png": encode(Image.fromarray(pixels), "PNG")})
    flags = ["--cpu", "--weights", tmp_path / "net.h5"]
    succeed("eval", *flags, "--data", tmp_path / "p", *split, "--predictions", tmp_path / "a.csv")
    succeed("predict", *flags, tmp_path / "p", "--csv", tmp_path / "b.csv")
    scored, predicted = ({row["file"]: float(row["probability1"]) for row in rows(tmp_path / f"{n}.csv")} for n in "ab")
    assert len(scored) == (2 if split else 8)
    assert scored == pytest.approx({file: predicted[file] for file in scored}, abs=2e-6)


@pytest.mark.parametrize("inside", ["disc", "val/disc", "test/disc"])
def test_eval_takes_a_single_class(inside, tiny_run, tmp_path):
    write_tree(tmp_path, {f"heldout/{inside}/0.jpg": photo(0)})
    result = succeed("eval", "--cpu", "--weights", tiny_run / "last.h5", "--data", tmp_path / "heldout")
    assert "all 1 images" in result.stdout
    assert "Warning" not in result.stderr


def test_eval_scores_the_test_photos_if_there_are_no_validation_ones(photos, tiny_set, tiny_run, tmp_path):
    shutil.copytree(photos, tmp_path / "both/train")
    shutil.copytree(tiny_set.parent / "photos/val", tmp_path / "both/test")
    assert (
        "16 test images"
        in succeed("eval", "--cpu", "--weights", tiny_run / "last.h5", "--data", tmp_path / "both").stdout
    )


def test_a_sets_predictions_add_paths_where_names_repeat(tiny_set, tiny_run, tmp_path):
    succeed("eval", "--cpu", "--weights", tiny_run / "last.h5", "--data", tiny_set, "--predictions", tmp_path / "a.csv")
    written = rows(tmp_path / "a.csv")
    assert len(written) == 16
    assert [row["path"] for row in written] == [f"val/{row['label']}/{row['file']}" for row in written]


def test_predict_writes_its_predictions(photos, tiny_run, tmp_path):
    words = ["predict", photos, "--cpu", "--weights", tiny_run / "last.h5", "--top", 2, "--csv", tmp_path / "a.csv"]
    printed = json.loads(succeed(*words, "--json").stdout)
    assert len(printed) == 40
    assert [(row["file"], row["guess2"], float(row["probability2"])) for row in rows(tmp_path / "a.csv")] == [
        (one["file"], one["predictions"][1]["class"], round(one["predictions"][1]["probability"], 6)) for one in printed
    ]


def test_neighbours_searches_photos(photos, tiny_run, tmp_path):
    words = ["--cpu", "--weights", tiny_run / "last.h5", "--data", photos, "--index", tmp_path / "i.h5", "--json"]
    [found] = json.loads(succeed("neighbours", photos / "disc/0000.jpg", "--top", 99, *words).stdout)
    assert len(found["neighbours"]) == 32


def test_advice_on_flags_says_whose_they_are(tmp_path):
    write_tree(tmp_path, {"photos/0.jpg": photo(0)})
    assert "--labels a table of file names and classes. Such flags are `prepare`'s" in refusal(
        *train_words(tmp_path / "photos", tmp_path / "run")
    )


def test_train_refuses_a_single_class(tmp_path):
    write_tree(tmp_path, {f"photos/cat/{n}.jpg": photo(0, n) for n in range(4)})
    assert "a single class, 'cat'" in refusal(*train_words(tmp_path / "photos", tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def swap_two_classes(photos):
    """Their files have the same names, sizes and times."""
    for path in photos.glob("*/*"):
        path.write_bytes(path.read_bytes().ljust(5000, b"\0"))
        os.utime(path, (0, 0))
    yield
    for old, new in (("disc", "x"), ("ring", "disc"), ("x", "ring")):
        (photos / old).rename(photos / new)
    yield


def test_no_command_goes_by_an_earlier_look_at_the_photos(photos, tiny_run, tmp_path):
    save_random_weights(tmp_path / "net.h5", TINY, sorted(folder.name for folder in photos.iterdir()))
    flags, found = ["--cpu", "--weights", tmp_path / "net.h5", "--data", photos], []
    query = shutil.copy(photos / "disc/0001.jpg", tmp_path)
    for number, _ in enumerate(swap_two_classes(photos)):
        succeed("eval", *flags, "--predictions", tmp_path / "a.csv")
        # The copy has each photo at the same place in its batch, which some processors' BLAS needs to round alike.
        unseen = shutil.copytree(photos, tmp_path / f"copy{number}", copy_function=shutil.copy)
        succeed("eval", *flags[:-1], unseen, "--predictions", tmp_path / "b.csv")
        ours, theirs = ((tmp_path / name).read_text(encoding="utf-8") for name in ("a.csv", "b.csv"))
        assert ours == theirs.replace(str(unseen), str(photos))
        succeed(*train_words(photos, tmp_path / str(number), "--steps", 0))
        [near] = json.loads(succeed("neighbours", query, *flags, "--json").stdout)
        found.append(
            (
                [row["probability1"] for row in rows(tmp_path / "a.csv") if row["label"] == "disc"],
                read_weights(tmp_path / str(number) / "last.h5").trained_on,
                near["neighbours"][0]["class"],
            )
        )
    probabilities, fingerprints, nearest = zip(*found, strict=True)
    assert probabilities[0] != probabilities[1]
    assert fingerprints[0] != fingerprints[1]
    assert nearest == ("disc", "ring")


@posix_only
def test_an_unreadable_photo_is_named_each_time_and_counts_once_it_can_be_read(photos, tmp_path, monkeypatch):
    save_random_weights(tmp_path / "net.h5", TINY, sorted(folder.name for folder in photos.iterdir()))
    flags, read = ["--cpu", "--weights", tmp_path / "net.h5", "--data", photos], Extent.read
    locked, query = photos / "cross/0000.jpg", photos / "disc/0001.jpg"

    def as_a_user(extent):  # root could read it
        if not Path(extent.path).stat().st_mode & 0o400:
            raise PermissionError(13, "Permission denied")
        return read(extent)

    monkeypatch.setattr(Extent, "read", as_a_user)
    monkeypatch.setattr(retrieval, "STEPS", 2)
    locked.chmod(0)
    for _ in range(2):
        for words in (["eval", *flags], train_words(photos, tmp_path / "run", "--steps", 0)):
            assert "cross/0000.jpg: Permission denied" in succeed(*words).stderr
        for codes in (["--codes", 8], []):
            result = succeed("neighbours", query, *flags, *codes, "--top", 99, "--json")
            near = json.loads(result.stdout)[0]["neighbours"]
            assert (len(near), "1 unreadable file(s) are not searched" in result.stderr) == (31, True)
            assert ("cross", "0000.jpg") not in [(neighbour["class"], neighbour["file"]) for neighbour in near]
        assert (near[0]["class"], near[0]["file"]) == ("disc", "0001.jpg")
    locked.chmod(0o600)
    assert "all 40 images" in succeed("eval", *flags).stdout
    assert len(json.loads(succeed("neighbours", query, *flags, "--top", 99, "--json").stdout)[0]["neighbours"]) == 32

    for path in sorted(photos.glob("*/*"))[:6]:
        path.chmod(0)
    assert "too many" in refusal("eval", *flags)


def sets_in(cache):
    return list(cache.rglob("*.h5"))


@pytest.mark.parametrize("ending", ["finished", "failed", "stopped"])
def test_the_temporary_set_is_private_and_ends_with_the_command(ending, photos, tmp_path, user_cache, monkeypatch):
    modes = set()

    def look():
        modes.update(path.parent.stat().st_mode & 0o777 for path in sets_in(user_cache))
        if ending == "failed":
            raise AlexNetError("It failed.")
        if ending == "stopped":
            signal.raise_signal(system.STOP_SIGNALS[0])

    before_call(monkeypatch, packing, "write_shard", 2, look)
    status = run(*train_words(photos, tmp_path / "run", "--epochs", 1)).exit_code
    assert status == {"finished": 0, "failed": 1, "stopped": 128 + system.STOP_SIGNALS[0]}[ending]
    private = 0o777 if sys.platform == "win32" else 0o700  # Windows has no such bits
    assert (modes, sets_in(user_cache)) == ({private}, [])


def test_what_a_kill_left_is_removed_but_not_what_is_in_use_or_was_kept_by_an_earlier_release(
    photos, tiny_run, user_cache
):
    with PhotoFolder(photos).prepared(Preprocessing(8)) as in_use:
        write_tree(user_cache, {"copies/killed/train-00000.h5": "x", "sets/earlier/set/train-00000.h5": "x"})
        succeed("eval", "--cpu", "--weights", tiny_run / "last.h5", "--data", photos, "--split", "train")
        assert {path.parent for path in sets_in(user_cache)} == {in_use, user_cache / "sets/earlier/set"}


def test_the_replicas_of_a_job_share_one_set_and_wait_for_it(photos, user_cache):
    with PhotoFolder(photos).prepared(Preprocessing(8), job=1) as first:
        other = FileLock(first / ".turn")
        waiting = PhotoFolder(photos, on_progress=other.release)
        other.acquire()  # the second replica reports progress while it waits, which ends the wait
        with waiting.prepared(Preprocessing(8), job=1) as second:
            assert (second, other.is_locked) == (first, False)
        assert len(open_split(first, "train")) == 32
    assert not sets_in(user_cache)
