"""One net sees one file in one way, whichever command or method is given it."""

import csv
import json
import os
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image, ImageDraw
from safetensors import safe_open

from alexnet_cupy import AlexNetError, load
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.inference.classifier import Classifier
from alexnet_cupy.pipelines.dataset.split import Split
from tests.commands import ROOT, metrics, refusal, run, succeed
from tests.files.test_images import display_p3
from tests.interchange.model_zoo import convolutions_alone
from tests.nets import TINY, assert_close, save_random_weights
from tests.pipelines.photos import encode, scene, tar, write_tree, zipped

SIZE, CROP = 40, 34  # at this size a prepared set holds JPEGs
MODEL = TINY.model_copy(update={"input": TINY.input.model_copy(update={"size": SIZE, "crop": CROP})})
ADAPT = ["adapt", "--cpu", "--weights", "net.h5", "--data"]
TRAIN = ["train", "--cpu", "--init", "net.h5", "--epochs", 1, "--data"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_random_weights(tmp_path / "net.h5", MODEL, ["a", "b"])


def scores(*words):
    return json.loads(succeed("eval", "--cpu", "--json", *words).stdout)


def odd_files(seed):
    """Yields each file's name, its bytes, and the upright RGB picture that it stands for."""
    noise = np.random.default_rng(seed).integers(0, 256, (5, 50, 90, 4), np.uint8)
    deep = noise[0, :, :50, 0]
    yield "deep.png", encode(Image.fromarray(np.uint16(deep) << 4 | 5), "PNG"), np.dstack([deep] * 3)
    is_opaque = noise[1, ..., 3:] > 100
    cut_out = np.dstack([noise[1, ..., :3], np.uint8(255) * is_opaque])
    yield "transparent.png", encode(Image.fromarray(cut_out), "PNG"), np.where(is_opaque, cut_out[..., :3], 255)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    yield "turned.png", encode(Image.fromarray(noise[2, ..., :3]), "PNG", exif=exif), np.rot90(noise[2, ..., :3], -1)
    yield "wide.png", encode(Image.fromarray(noise[3, :25, :, :3]), "PNG"), noise[3, :25, :, :3]


def as_the_net_sees(picture, fit):
    image, (height, width, _) = Image.fromarray(np.uint8(picture)), picture.shape
    if fit == "whole":
        return image.resize((CROP, CROP), Image.Resampling.BILINEAR).tobytes()
    side = min(height, width)
    left, top = (width - side) // 2, (height - side) // 2
    square = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
    return centre(np.asarray(square))


def centre(square):
    corner = (len(square) - CROP) // 2
    return square[corner : corner + CROP, corner : corner + CROP].tobytes()


@pytest.mark.parametrize(("photos", "fit"), [("photos", "crop"), ("photos.zip", "whole"), ("photos.tar.gz", "crop")])
def test_every_command_and_method_finds_the_same_pixels(photos, fit, monkeypatch):
    tree, expected = {}, {"train": set(), "val": set()}
    for seed, folder in enumerate(["train/a", "train/b", "val/a", "val/b"]):
        for name, data, picture in odd_files(seed):
            tree[f"{folder}/{name}"] = data
            expected[folder[:-2]].add(as_the_net_sees(picture, fit))
    write_tree(Path(), {"loose": tree, "photos": tree, "photos.zip": zipped(tree), "photos.tar.gz": tar(tree, "gz")})
    training, validation = expected.values()

    shown, forward, image = set(), Classifier._forward, Split.image

    def spy_on_the_net(net, squares, crops):
        shown.update(map(centre, squares))
        return forward(net, squares, crops)

    def spy_on_the_loader(split, row):
        shown.add(centre(square := image(split, row)))
        return square

    def pixels(action, *words):
        shown.clear()
        action(*words)
        return set(shown)

    monkeypatch.setattr(Classifier, "_forward", spy_on_the_net)
    monkeypatch.setattr(Split, "image", spy_on_the_loader)
    everything = training | validation
    assert pixels(succeed, *ADAPT, photos, "--fit", fit) == everything
    assert (
        pixels(succeed, "train", "--cpu", "--data", photos, "--init", "run", "--epochs", 1, "--run", "b") == everything
    )
    for words, wanted in [
        (["eval"], validation),
        (["eval", "--weights", "b", "--split", "train"], training),
        (["predict", photos], everything),
        (["features", photos, "--fit", fit], everything),
        (["neighbours", photos], everything),
        (["show", "units", "conv1"], training),
        (["show", "mistakes"], validation),
        (["show", "focus", photos], everything),
        (["report"], everything),
    ]:
        assert pixels(succeed, *words, "--cpu") == wanted, words
    files = sorted(Path("loose/val/a").iterdir())
    assert len(of_four := set().union(*(pixels(succeed, "show", "maps", file, "--cpu") for file in files))) == 4
    assert of_four < validation

    model = load("run", "cpu")
    for method in (model.predict, model.features, model.saliency, lambda images: model.activations(images, "conv1")):
        assert pixels(method, photos) == everything
        assert pixels(method, files) == pixels(method, map(Image.open, files)) == of_four


@pytest.mark.parametrize("fit", ["crop", "whole"])
def test_the_manuals_onnx_example_agrees_with_predict(fit, capsys):
    files = {name: data for name, data, _ in odd_files(9)}
    files["profile.png"] = encode(scene(0).resize((77, 50)), "PNG", icc_profile=display_p3())
    files["palette.gif"] = encode(scene(1).quantize(8), "GIF", transparency=0)
    files["grey.jpg"] = encode(scene(2).convert("L"), icc_profile=display_p3())
    files["grey.png"] = encode(scene(3).convert("LA"), "PNG", icc_profile=display_p3())
    training = {f"{label}/{seed}{name}": data for seed, label in enumerate("abab") for name, data, _ in odd_files(seed)}
    write_tree(Path(), {"photos": training, "new": files})
    succeed(*ADAPT, "photos", "--fit", fit)
    assert ("the whole image" in succeed("export").stdout) == (fit == "whole")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-photos.md").read_text("utf-8"), re.DOTALL)[1]
    for name in files:
        exec(example.replace("photos/cat/IMG_0001.jpg", f"new/{name}"), variables := {})
        assert variables["probabilities"] == pytest.approx(load("run", "cpu").predict(f"new/{name}"), abs=1e-4), name


def test_an_exported_file_holds_nothing_about_the_photos(tiny_run):
    for name in ("net.onnx", "net.safetensors"):
        succeed("export", "--weights", tiny_run, "--out", name)
    with safe_open("net.safetensors", "numpy") as file:
        keys = set(file.metadata())
    assert keys == {entry.key for entry in onnx.load("net.onnx").metadata_props}
    assert keys == {"producer", "model", "classes", "class_names"}


def write_grain(folder, seed, count, side):
    random = np.random.default_rng(seed)
    for label, sigma in (("a", 2), ("b", 2.5)):
        for number in range(count):
            pixels = random.normal(random.integers(110, 140), sigma, (side, side, 3)).round().astype(np.uint8)
            write_tree(Path(folder), {f"{label}/{number}.png": encode(Image.fromarray(pixels), "PNG")})


def test_adapt_learns_a_grain_that_jpeg_would_alter(user_cache):
    onnx.save(convolutions_alone(classes=8), "convolutions.onnx")
    succeed("import", "convolutions.onnx", "--preprocessing", "caffe", "--out", "convolutions.h5")
    write_grain("photos", 0, 12, 256)
    write_grain("fresh", 1, 10, 256)
    assert "error 0.0%" in succeed(*ADAPT, "photos", "--weights", "convolutions.h5").stdout
    assert scores("--data", "fresh")["top1_error"] == 0
    assert not user_cache.exists()


@pytest.mark.parametrize("is_large", [False, True])
def test_train_validates_on_the_pixels_that_eval_scores(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr("alexnet_cupy.pipelines.dataset.prepare.MAX_EXACT_BYTES", 1000)
    stored, jpeg = {"train": set(), "val": set()}, Split.jpeg
    monkeypatch.setattr(Split, "jpeg", lambda of, row: (stored[of.name].add(jpeg(of, row)[1:4]), jpeg(of, row))[1])
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (60, 45, 60, 3), np.uint8)):
        data = encode(Image.fromarray(pixels), "PNG")
        write_tree(Path("photos", "ab"[number % 2]), {f"{number}.png": data, f"copy of {number}.png": data})
    succeed(*TRAIN, "photos", "--steps", 3)
    succeed(*TRAIN, "photos")
    assert stored == {"train": {b"\xd8\xff\xe0" if is_large else b"PNG"}, "val": {b"PNG"}}

    [epoch] = metrics(Path("run"))
    report = scores("--weights", "run/last.h5", "--split", "val", "--predictions", "a.csv")
    assert (report["images"], report["seen"], report["top1_error"]) == (12, 0, epoch["val_top1_error"])
    with Path("a.csv").open(encoding="utf-8") as table:
        right = [row[f"probability{1 + (row['guess1'] != row['label'])}"] for row in csv.DictReader(table)]
    assert -np.log(np.float64(right)).mean() == pytest.approx(epoch["val_loss"], rel=1e-4)


def write_objects_at_the_side(folder, seeds, shape, is_plain=False):
    for seed in seeds:
        image = Image.new("RGB", (240, 100), "grey") if is_plain else scene(seed).point(lambda v: v // 3)
        image, (x, y) = image.resize((240, 100)), np.random.default_rng(seed).integers(0, 12, 2).tolist()
        x += 170 * (seed % 4 // 2)
        ImageDraw.Draw(image).rectangle((x, 3 * y, x + 50, 3 * y + 50), ("red", "blue")[seed % 2])
        image = image if shape == "wide" or (shape == "mixed" and seed % 8 < 4) else image.rotate(90, expand=True)
        write_tree(Path(folder), {f"{'ab'[seed % 2]}/{seed}.png": encode(image, "PNG")})


@pytest.mark.parametrize(("shape", "is_plain"), [("wide", False), ("tall", False), ("mixed", False), ("wide", True)])
def test_adapt_takes_the_whole_photo_where_that_is_better_and_the_net_keeps_it(shape, is_plain):
    write_objects_at_the_side("photos", range(80), shape, is_plain)
    write_objects_at_the_side("fresh", range(100, 140), shape, is_plain)
    assert "The net will see the whole image" in succeed(*ADAPT, "photos").stderr
    error = scores("--data", "fresh")["top1_error"]
    assert max(error, scores("--data", "fresh", "--crops", 10)["top1_error"]) <= 0.1
    assert scores("--data", "fresh", "--fit", "crop")["top1_error"] > 0.3

    Path("tiny.toml").write_text(
        (ROOT / "tests/tiny.toml").read_text("utf-8").replace("28", "40").replace("24", "34"), "utf-8"
    )
    succeed("train", "--cpu", "--data", "photos", "--init", "run", "--model", "tiny.toml", "--steps", 0, "--run", "b")
    assert scores("--data", "fresh", "--weights", "b")["top1_error"] == error
    for exported in ("net.onnx", "net.safetensors"):
        succeed("export", "--out", exported)
        succeed("import", exported, "--out", f"{exported}.h5")
        assert scores("--data", "fresh", "--weights", f"{exported}.h5")["top1_error"] == error


def test_a_fit_can_be_given_and_a_whole_photo_is_not_taken_from_a_set():
    write_objects_at_the_side("photos", range(24), "wide")
    assert "with the centre crop" in succeed(*ADAPT, "photos", "--fit", "crop", "--run", "cropped").stdout
    succeed(*ADAPT, "photos", "--fit", "whole")
    photo, adapted, pretrained = "photos/a/0.png", load("run", "cpu"), load("net.h5", "cpu")
    for fit, of_pretrained in ((None, "whole"), ("crop", None)):
        assert_close(adapted.features(photo, fit), pretrained.features(photo, of_pretrained), 0)
    [together] = json.loads(succeed("predict", photo, "--cpu", "--json", "--weights", "run", "cropped").stdout)
    mean = (adapted.predict(photo) + load("cropped", "cpu").predict(photo)) / 2
    assert together["predictions"][0]["probability"] == pytest.approx(mean.max(), abs=1e-5)

    succeed("prepare", "--imagenet", "photos", "--size", SIZE)
    for words in (["eval"], ["train", "--init", "run", "--run", "b", "--steps", 0], ["adapt", "--weights", "run"]):
        assert "Give the photos themselves, or --fit crop" in refusal(*words, "--cpu", "--data", "prepared")
        succeed(*words, "--cpu", "--data", "prepared", "--fit", "crop")


def test_an_object_in_the_middle_keeps_the_centre_crop():
    for seed in range(60):
        image = scene(seed).resize((300, 60))
        ImageDraw.Draw(image).rectangle((140, 20, 160, 40), ("red", "blue")[seed % 2])
        write_tree(Path("photos"), {f"{'ab'[seed % 2]}/{seed}.png": encode(image, "PNG")})
    assert "The net will see the centre crop" in succeed(*ADAPT, "photos").stderr


@pytest.mark.parametrize(
    "names",
    [
        ["1.png", "2.png", "10.png", "92.png"],
        ["run2/face-9.png", "run2/face-10.png", "run10/face-1.png"],
        ["contrast_0.05.png", "contrast_0.25.png", "contrast_0.5.png", "contrast_1.png"],
        ["tilt_-45.png", "tilt_-5.png", "tilt_0.png", "tilt_5.png", "tilt_45.png"],
        ["a.png", "a01.png", "a1.png", "a2.png", "ab.png"],
    ],
)
def test_numbered_stimuli_are_in_the_order_of_their_values(names):
    tree = {name: encode(scene(number), "PNG") for number, name in enumerate(names)}
    write_tree(Path(), {"s": tree, "s.tar.gz": tar(tree, "gz")})
    for place in ("s", "s.tar.gz"):
        said = succeed("features", place, "--cpu", "--weights", "net.h5", "--layers", "fc6").stdout
        with h5py.File("features.h5") as file:
            assert [Path(name).relative_to(place).as_posix() for name in file["files"].asstr()] == names
            expected = load("net.h5", "cpu").features([f"s/{name}" for name in names], fit="whole")
            assert_close(file["features/fc6"][()], expected, 1e-5)
        assert f"{names[0]}, {place}/{names[1]}" in said.replace(os.sep, "/")


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "GIF"), ("RGBA", "WEBP")])
def test_a_white_shape_on_nothing_is_refused(mode, format):
    for sides in range(3, 11):
        image = Image.new("RGBA", (64, 64))
        ImageDraw.Draw(image).regular_polygon((32, 32, 25), sides, fill="white")
        data = encode(image if mode == "P" else image.convert(mode), format, lossless=True)
        write_tree(Path("s"), {f"{'ab'[sides % 2]}/{sides}.{format.lower()}": data})
    net = ["--cpu", "--weights", "net.h5"]
    for words in (
        ["features", "s", "--rdm", *net],
        ["predict", "s", *net],
        ["eval", "--data", "s", *net],
        [*ADAPT, "s"],
        [*TRAIN, "s"],
        ["prepare", "--imagenet", "s"],
    ):
        result = run(*words)
        assert (result.exit_code, "blank once its transparent parts are made white" in result.stderr) == (1, True)
    assert not Path("features.h5").exists()
    with pytest.raises(AlexNetError, match="transparent"):
        load("net.h5", "cpu").predict(image)
    assert len(load("net.h5", "cpu").predict(Image.new("RGBA", (8, 8), "white"))) == 1


def test_features_name_their_weights_and_leave_no_stale_picture(tiny_run):
    write_tree(Path("s"), {f"{number}.png": encode(scene(number), "PNG") for number in range(3)})
    words, best = ["features", "s", "--cpu", "--weights", shutil.copytree(tiny_run, "run")], Path("run/best.h5")
    step = read_weights(best).step
    assert f"of {best}, at step {step}" in succeed(*words, "--rdm").stdout
    with h5py.File("features.h5") as file:
        assert (file.attrs["weights"].decode(), file.attrs["step"]) == (str(best), step)
    succeed(*words)
    assert not Path("features.png").exists()
    succeed("dump-filters", "conv1", "--out", "features.png")
    succeed(*words)
    assert Path("features.png").exists()
