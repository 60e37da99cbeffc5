"""A new run tests whether mirror images would confuse its classes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from alexnet_cupy.checkpoint.weights_file import read_weights
from tests.commands import assert_same_run, metrics, refusal, succeed, train_words
from tests.nets import TINY_FILE, TINY_MODERN_FILE
from tests.outside_data import unpack_outside
from tests.pipelines.photos import encode, write_tree


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_letters(letters, count=160, in_colours=False):
    random = np.random.default_rng(0)
    for number in range(count):
        paper, ink = map(tuple, random.integers(0, 256, (2, 3)).tolist()) if in_colours else ("black", "white")
        image, font = Image.new("RGB", (128, 128), paper), ImageFont.load_default(int(random.integers(70, 96)))
        ImageDraw.Draw(image).text(
            64 + random.uniform(-9, 9, 2), letters[number % len(letters)], ink, font, anchor="mm"
        )
        turned = image.rotate(random.uniform(-15, 15), fillcolor=paper).resize((28, 28))
        write_tree(Path("photos"), {f"{number % len(letters)}/{number}.png": encode(turned, "PNG")})


def mirrors_of(run):
    return read_weights(Path(run, "last.h5")).model.training.mirrors


def test_b_d_p_and_q_are_learnt_also_across_a_stop_and_under_another_model():
    write_letters("bdpq", 400)
    words = train_words("photos", "run", "--epochs", 10)
    assert "Mirror images would confuse" in succeed(*words, "--steps", 5).stderr
    succeed(*words)
    assert metrics(Path("run"))[-1]["val_top1_error"] <= 0.1
    succeed(*train_words("photos", "flagged", "--epochs", 10, "--without", "mirrors"))
    assert_same_run(Path("run"), Path("flagged"))
    assert "mirrors" in refusal(*words, "--mirrors")

    shutil.rmtree("photos")
    write_letters("AHOT", 40)  # which a test would let it mirror
    succeed(*train_words("photos", "tuned", "--init", "run", "--steps", 0))
    succeed(*train_words("photos", "forced", "--init", "run", "--steps", 0, "--mirrors"))
    assert (mirrors_of("tuned"), mirrors_of("forced")) == (False, True)


@pytest.mark.parametrize(
    ("letters", "in_colours", "mirrors"),
    [("<>", True, False), ("/\\", False, False), ("bdAHOTXM", False, False), ("AHOT", False, True)],
)
def test_other_classes(letters, in_colours, mirrors):
    write_letters(letters, 240, in_colours)
    said = succeed(*train_words("photos", "run", "--steps", 0)).stderr
    assert (mirrors_of("run"), "no harm" in said, "would confuse" in said) == (mirrors, mirrors, not mirrors)


@pytest.mark.parametrize(("angles", "mirrors"), [((45, -45), False), ((-10, 10, 90), False), ((0, 90), True)])
def test_gratings_too_fine_for_a_thumbnail(angles, mirrors):
    random, (y, x) = np.random.default_rng(0), np.mgrid[:96, :96]
    for number in range(120):
        angle, period, phase = np.radians(angles[number % len(angles)]), *random.uniform(3, 5, 2)
        wave = np.sin(2 * np.pi * ((x * np.cos(angle) + y * np.sin(angle)) / period + phase))
        pixels = np.uint8(random.uniform(60, 190) + 30 * wave + random.uniform(-20, 20, x.shape))
        write_tree(Path("photos"), {f"{number % len(angles)}/{number}.png": encode(Image.fromarray(pixels), "PNG")})
    Path("wide.toml").write_text(TINY_FILE.read_text("utf-8").replace("28", "96").replace("24", "88"), "utf-8")
    succeed(*train_words("photos", "run", "--steps", 0, "--model", "wide.toml"))
    assert mirrors_of("run") == mirrors


def test_a_flag_or_a_models_file_decides_and_so_does_a_net_that_knows_the_classes():
    write_letters("bdpq")
    Path("mirrored.toml").write_text(TINY_FILE.read_text("utf-8") + "mirrors = true\n", "utf-8")
    succeed(*train_words("photos", "flag", "--steps", 0, "--mirrors"))
    succeed(*train_words("photos", "flag", "--steps", 1))
    succeed(*train_words("photos", "file", "--steps", 0, "--model", "mirrored.toml"))
    succeed(*train_words("photos", "tuned", "--steps", 0, "--init", "flag"))
    assert all(map(mirrors_of, ("flag", "file", "tuned")))
    assert "contradict" in refusal(*train_words("photos", "both", "--mirrors", "--without", "mirrors"))


def test_a_net_of_other_classes_has_not_decided(tiny_run):
    write_letters("bdpq")
    succeed("train", "--cpu", "--data", "photos", "--init", tiny_run, "--steps", 0)
    assert (mirrors_of(tiny_run), mirrors_of("run")) == (True, False)


def test_real_photos_keep_them(tmp_path):
    photos = unpack_outside("imagenette.tar.gz", tmp_path) / "imagenette"
    assert "no harm" in succeed(*train_words(photos, "run", "--steps", 0, "--model", TINY_MODERN_FILE)).stderr
