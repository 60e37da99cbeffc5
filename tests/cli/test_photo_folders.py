"""`--data` on a folder of photos."""

import csv
import json
import shutil
import signal
import threading
from contextlib import nullcontext

import pytest
from filelock import FileLock

from alexnet_cupy import load
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.preparing import packing
from alexnet_cupy.pipelines.preparing.cache import as_prepared
from tests.commands import assert_same_run, before_call, refusal, run, succeed, train_words
from tests.pipelines.photos import photo, write_tree


@pytest.fixture
def photos(tmp_path, tiny_set):
    """Five of each of `tiny_run`'s classes, named alike in each."""
    return shutil.copytree(tiny_set.parent / "photos/train", tmp_path / "photos")


def rows(path):
    with path.open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def quietly():
    return nullcontext(lambda *_: None)


def test_training_on_photos_is_training_on_their_prepared_set(photos, tmp_path):
    inside = photos / "run"  # whose curves must not become a class
    assert "Preparing" in succeed(*train_words(photos, inside, "--epochs", 2, "--steps", 4)).stderr
    assert "Preparing" not in succeed(*train_words(photos, inside, "--epochs", 2)).stderr
    succeed("prepare", "--imagenet", photos, "--size", 28, "--out", tmp_path / "set")
    succeed(*train_words(tmp_path / "set", tmp_path / "other", "--epochs", 2))
    assert_same_run(inside, tmp_path / "other")

    words = ["eval", "--cpu", "--weights", inside / "last.h5", "--data", photos]
    whole, held_out = succeed(*words), succeed(*words, "--split", "val")
    assert "all 40 images" in whole.stdout
    assert "trained on most of these" in whole.stderr
    assert "8 val images" in held_out.stdout
    assert not {"Preparing", "Warning:"} & set(held_out.stderr.split())


def test_eval_scores_every_photo_of_some_classes(photos, tiny_run, tmp_path):
    for folder in sorted(photos.iterdir())[:-3]:
        shutil.rmtree(folder)
    files, model = sorted(photos.glob("*/*")), load(tiny_run / "last.h5", "cpu")
    words = ["eval", "--cpu", "--weights", tiny_run / "last.h5", "--data", photos, "--json"]
    report = json.loads(succeed(*words, "--predictions", tmp_path / "a.csv", "--per-class", tmp_path / "b.csv").stdout)

    with as_prepared(photos, 28, quietly, only_to_score=True) as folder:
        images = open_split(folder, "train")
        guesses = [model.classes[n] for n in model.predict([images.image(i) for i in range(15)]).argmax(axis=1)]
    expected = [(str(file), file.parent.name, guess) for file, guess in zip(files, guesses, strict=True)]
    assert [(row["file"], row["label"], row["guess1"]) for row in rows(tmp_path / "a.csv")] == expected
    assert set(guesses) - set(images.classes)  # or a guess among the three alone would pass
    assert (report["images"], report["split"]) == (15, "all")
    assert report["top1_error"] == sum(label != guess for _, label, guess in expected) / 15
    assert [row["class"] for row in rows(tmp_path / "b.csv")] == images.classes

    write_tree(photos, {"yak/0.jpg": photo(0)})
    assert "the weights lack yak" in refusal(*words)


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


def test_predict_writes_its_guesses(photos, tiny_run, tmp_path):
    words = ["predict", photos, "--cpu", "--weights", tiny_run / "last.h5", "--top", 2, "--csv", tmp_path / "a.csv"]
    printed = json.loads(succeed(*words, "--json").stdout)
    assert len(printed) == 40
    assert [(row["file"], row["guess2"], float(row["probability2"])) for row in rows(tmp_path / "a.csv")] == [
        (own["file"], own["predictions"][1]["class"], round(own["predictions"][1]["probability"], 6)) for own in printed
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


CHANGES = {
    "added": lambda photos: write_tree(photos, {"disc/new.jpg": photo(0)}),
    "edited": lambda photos: write_tree(photos, {"disc/0000.jpg": photo(0)}),
    "removed": lambda photos: (photos / "disc/0000.jpg").unlink(),
    "relabelled": lambda photos: (photos / "disc/0000.jpg").rename(photos / "ring/a.jpg"),
    "class renamed": lambda photos: (photos / "disc").rename(photos / "disk"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_cache_notices_a_change_and_keeps_the_old_set_only_while_it_is_read(change, photos, user_cache):
    with as_prepared(photos, 8, quietly) as old:
        CHANGES[change](photos)
        with as_prepared(photos, 8, quietly) as new:
            assert open_split(old, "train").fingerprint != open_split(new, "train").fingerprint
    with as_prepared(photos, 8, quietly):
        assert [index.parent for index in user_cache.rglob("index.h5")] == [new]


def test_a_damaged_cache_is_made_again_by_whoever_has_its_turn(photos):
    with as_prepared(photos, 8, quietly) as folder:
        (folder / "train-00000.h5").write_bytes(b"x")
    (other := FileLock(folder.parent / ".lock", thread_local=False)).acquire()

    def show(done, total, status):
        if "waiting" in status:
            threading.Thread(target=other.release).start()

    with as_prepared(photos, 8, lambda: nullcontext(show)) as folder:
        assert not other.is_locked
        assert len(open_split(folder, "train")) == 32


def test_a_scheduler_can_stop_the_preparing(photos, tmp_path, monkeypatch):
    before_call(monkeypatch, packing, "write", 1, lambda: signal.raise_signal(signal.SIGTERM))
    assert run(*train_words(photos, tmp_path / "run")).exit_code == 128 + signal.SIGTERM
    assert "earlier run on 32 files" in succeed(*train_words(photos, tmp_path / "run", "--steps", 0)).stderr
