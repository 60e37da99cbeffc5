"""An error is measured on photos that the net has not learnt from, wherever those have gone since."""

import json
import shutil

import h5py
import numpy as np
import pytest
from PIL import ExifTags, Image

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.files.images import NO_SPECTRA
from alexnet_cupy.files.preprocessing import Preprocessing
from alexnet_cupy.pipelines.dataset import duplicates
from alexnet_cupy.pipelines.dataset.examples import draw_photos
from alexnet_cupy.pipelines.dataset.related import find_related
from alexnet_cupy.pipelines.dataset.split import Split
from tests.commands import assert_same_run, metrics, refusal, succeed, train_words
from tests.nets import TINY, save_random_weights
from tests.pipelines.photos import WNIDS, encode, scene, write_tree

DIGEST = 0x6A0509AFB8CD6F4A


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def learnt(tiny_set, tmp_path):
    """The 40 photos that `tiny_run` learnt from, moved and renamed."""
    for number, photo in enumerate(sorted(tiny_set.parent.glob("photos/train/*/*"))):
        write_tree(tmp_path, {f"learnt/{photo.parent.name}/IMG_{number}.jpg": photo.read_bytes()})
    return tmp_path / "learnt"


@pytest.fixture
def mixed(learnt, tiny_set):
    """Those, and the 16 that it was validated on."""
    return shutil.copytree(tiny_set.parent / "photos/val", shutil.copytree(learnt, "mixed"), dirs_exist_ok=True)


def scored(weights, data, *more):
    return json.loads(succeed("eval", "--cpu", "--weights", weights, "--data", data, "--json", *more).stdout)


def counts(*words):
    report = scored(*words)
    return report["images"], report["seen"]


def test_eval_leaves_them_out_and_says_how_many(mixed, tiny_run, tiny_set):
    report = scored(tiny_run / "last.h5", mixed, "--predictions", "predictions.csv", "--per-class", "classes.csv")
    assert report == scored(tiny_run / "last.h5", tiny_set.parent / "photos/val") | {"seen": 40}
    with open("predictions.csv") as predictions, open("classes.csv") as classes:  # noqa: PTH123
        assert sorted(line.split(",")[0][-8:] for line in [*predictions][1:]) == ["0000.jpg"] * 8 + ["0001.jpg"] * 8
        assert [line.split(",")[2] for line in classes][1:] == ["2"] * 8
    said = succeed("eval", "--cpu", "--weights", tiny_run / "last.h5", "--data", mixed).stdout
    assert "crop, 16 images of mixed\nLeft out 40 more" in said


def test_with_none_left_it_refuses_unless_the_training_split_is_asked_for(learnt, tiny_run, tiny_set):
    for command in (["eval"], ["show", "mistakes"]):
        assert "learnt from all 40" in refusal(*command, "--cpu", "--weights", tiny_run / "last.h5", "--data", learnt)
    assert "learnt from all 8" in refusal("report", tiny_run, "--cpu", "--data", learnt)
    assert counts(tiny_run / "last.h5", learnt, "--split", "train") == (32, 0)
    assert counts(tiny_run / "last.h5", tiny_set, "--split", "train") == (40, 0)


def test_so_do_mistakes_reports_and_other_sets(mixed, tiny_run, tmp_path):
    shown = succeed("show", "mistakes", "--cpu", "--weights", tiny_run / "last.h5", "--data", mixed, "--top", 99)
    wrong = 16 * scored(tiny_run / "last.h5", mixed)["top1_error"]
    assert (shown.stdout.count(".jpg"), shown.stdout.count("IMG_")) == (wrong, 0)
    assert "Left out 40 more" in shown.stderr

    succeed("prepare", "--imagenet", mixed, "--size", 28, "--val-fraction", 0.5)
    images, seen = counts(tiny_run / "last.h5", "prepared")
    with h5py.File("prepared/val-00000.h5") as shard:
        assert (images + seen, seen) == (32, sum(name.startswith(b"IMG_") for name in shard["names"]))
    succeed("report", tiny_run, "--data", "prepared", "--cpu")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"leave out {seen} validation" in page
    assert f"Of {images} validation photos" in page
    assert "IMG_" not in page


@pytest.mark.parametrize("fit", ["crop", "whole"])
def test_smaller_turned_copies_and_further_frames_are_left_out_too(fit, tmp_path):
    def frame(clip, number):
        return scene(clip, 220).crop((8 * number, 0, 8 * number + 160, 120))

    shots = list(np.ndindex(24, 4))
    write_tree(tmp_path, {f"old/{clip % 2}/v{clip}_{n}.jpg": encode(frame(clip, n)) for clip, n in shots})
    succeed(*train_words("old", "run", "--steps", 0))
    copies = {f"{clip % 2}/{4 * clip + n}.jpg": frame(clip, n).rotate(90, expand=True).reduce(2) for clip, n in shots}
    write_tree(tmp_path / "copies", {path: encode(copy, quality=60) for path, copy in copies.items()})
    assert counts("run/last.h5", "copies", "--fit", fit) == (8, 88)
    write_tree(tmp_path, {f"old/{clip % 2}/v{clip}_5.jpg": encode(frame(clip, 5)) for clip in range(24)})
    assert counts("run/last.h5", "old", "--fit", fit) == (10, 110)


def test_a_run_that_began_before_turns_were_known_keeps_its_split(tmp_path, monkeypatch):
    copies = (scene(n % 30).rotate(90 * (n // 30)) for n in range(60))
    write_tree(tmp_path, {f"photos/{n % 2}/{n}.jpg": encode(copy) for n, copy in enumerate(copies)})
    with monkeypatch.context() as earlier:
        earlier.setattr(duplicates, "find_related", lambda looks, sides, _: find_related(looks, sides, "upright"))
        earlier.setattr(Split, "spectra", lambda _: NO_SPECTRA)
        succeed(*train_words("photos", "whole", "--epochs", 2))
        succeed(*train_words("photos", "run", "--epochs", 2, "--steps", 3))
    succeed(*train_words("photos", "run", "--epochs", 2))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    succeed(*train_words("photos", "new", "--steps", 0))
    assert read_weights(tmp_path / "new/last.h5").trained_on != read_weights(tmp_path / "run/last.h5").trained_on


def test_an_ensemble_leaves_out_what_any_member_learnt(mixed, tiny_run, tmp_path):
    save_random_weights(tmp_path / "blank.h5", TINY, read_weights(tiny_run / "last.h5").classes)
    assert counts("blank.h5", mixed) == (56, 0)
    assert counts("blank.h5", mixed, "--weights", tiny_run / "last.h5") == (16, 40)


@pytest.mark.parametrize("way", ["init", "adapt"])
def test_a_net_made_from_it_remembers_them(way, mixed, tiny_run, tmp_path):
    draw_photos(tmp_path / "other", 30, train=3, val=1)
    pretrained = tiny_run / "last.h5"
    if way == "init":
        succeed("train", "--cpu", "--data", "other", "--init", pretrained, "--epochs", 1)
    else:
        succeed("adapt", "--cpu", "--data", "other", "--weights", pretrained)
    assert counts("run/best.h5", mixed) == (16, 40)
    assert len(read_weights(tmp_path / "run/best.h5").digests) == 40 + 24


def test_a_later_run_validates_without_them_also_when_continued(mixed, learnt, tiny_run, tmp_path):
    succeed("prepare", "--imagenet", mixed, "--size", 28, "--val-fraction", 0.5)
    words = ["train", "--cpu", "--init", tiny_run / "last.h5", "--epochs", 2]
    said, report = succeed(*words).stderr, scored("run/last.h5", "prepared")
    assert f"Validation leaves out {report['seen']} photo(s)" in said
    assert 0 < report["images"] < 16
    assert metrics(tmp_path / "run")[-1]["val_top1_error"] == report["top1_error"]
    succeed(*words, "--run", "again", "--steps", 1)
    succeed(*words, "--run", "again")
    assert_same_run(tmp_path / "again", tmp_path / "run")

    assert "All 8 validation photos are among those" in refusal(*words, "--data", learnt, "--run", "refused")
    assert "No photo is left" in refusal("adapt", "--cpu", "--weights", "run/last.h5", "--data", learnt, "--run", "a")


@pytest.mark.parametrize("data", ["p", "prepared"])
@pytest.mark.parametrize(("copies", "kept"), [(1, 60), (9, 51)])
def test_a_published_set_keeps_its_copies_only_while_they_are_few(copies, kept, data, tmp_path):
    for number in range(60):
        training = encode(scene(number if number < copies else 100 + number))
        folder = WNIDS[number % 2]
        write_tree(tmp_path, {f"p/train/{folder}/{number}.jpg": training})
        write_tree(tmp_path, {f"p/val/{folder}/{number}.jpg": encode(scene(number).resize((70, 70)))})
    succeed("prepare", "--imagenet", "p", "--size", 28)
    succeed(*train_words(data, "run", "--steps", 0))
    assert read_weights(tmp_path / "run/last.h5").settings.train_images == kept
    assert counts("run/last.h5", data) == (60, 0)

    succeed("prepare", "--imagenet", "p", "--size", 28, "--group-by", "none", "--out", "whole")
    succeed(*train_words("whole", "leaky", "--steps", 0))
    assert counts("leaky/last.h5", data) == ((60, 0) if copies == 1 else (51, 9))


def test_weights_that_record_no_photos_are_judged_as_before(learnt, tmp_path):
    succeed(*train_words(learnt, "run", "--steps", 0))
    with h5py.File("run/last.h5", "r+") as file:
        del file["digests"], file["spectra"]
    words = ["eval", "--cpu", "--data", learnt]
    whole, held_out = succeed(*words), succeed(*words, "--split", "val")
    assert "all 40 images" in whole.stdout
    assert "do not record the photos" in whole.stderr
    assert "8 val images" in held_out.stdout
    assert "Warning" not in held_out.stderr
    (learnt / "disc/IMG_10.jpg").unlink()
    assert "do not record the photos" in succeed(*words, "--split", "val").stderr


def test_a_digest_depends_on_the_pixels_alone_and_never_changes():
    pixels = (np.arange(200 * 150 * 3).reshape(150, 200, 3) % 251).astype(np.uint8)
    image, exif = Image.fromarray(pixels), Image.Exif()
    exif[ExifTags.Base.Artist], exif[ExifTags.Base.Orientation] = "someone", 3
    files = [encode(image, "PNG"), encode(image, "TIFF"), encode(image.rotate(180), "PNG", exif=exif)]
    assert {Preprocessing(size).read(file).digest for file in files for size in (28, 256)} == {DIGEST}
    pixels[70, 70] += 100
    assert Preprocessing(28).read(Image.fromarray(pixels)).digest != DIGEST


def test_a_command_needs_only_the_shards_of_its_own_split(tiny_set, tiny_run, learnt):
    for split in ("train", "val"):
        shutil.copytree(tiny_set, f"no-{split}", ignore=shutil.ignore_patterns(f"{split}-*"))
    assert scored(tiny_run / "last.h5", "no-train") == scored(tiny_run / "last.h5", tiny_set)
    flags = ["--cpu", "--weights", tiny_run / "last.h5", "--data", "no-val", "--index", "index.h5", "--json"]
    assert len(json.loads(succeed("neighbours", learnt, *flags).stdout)) == 40
