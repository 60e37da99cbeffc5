"""The views of `show`. A net with weights set by hand makes it plain what each must find."""

import os
import shutil
import tracemalloc
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.text import Text
from PIL import Image

from alexnet_cupy import AlexNetError, load
from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights, write_weights
from alexnet_cupy.figures import drawing
from alexnet_cupy.inference.estimates import Outcomes
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.reading import validate_model
from alexnet_cupy.network.network import Network
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.feeds.cache import ImageCache
from alexnet_cupy.pipelines.views.focus import GradCam
from alexnet_cupy.pipelines.views.mistakes import Mistake, Mistakes, draw_mistakes
from alexnet_cupy.pipelines.views.units import GREY, TopPatches, find_top_patches
from alexnet_cupy.text import find_class, short_names
from tests.commands import refusal, run, succeed, train_words
from tests.marks import posix_only
from tests.nets import TINY_FILE, TINY_MODERN, save_random_weights
from tests.pipelines.photos import scene
from tests.zoo import ZOO

SIZE, CROP, SPOT = 40, 32, 6
LAYERS = [
    {"type": "conv", "name": "conv1", "filters": 4, "kernel": 3, "padding": [2, 0, 1, 1]},
    {"type": "max_pool", "kernel": 2, "stride": 2},
    {"type": "conv", "name": "conv2", "filters": 4, "kernel": 3, "padding": 1, "reads": "own"},
    {"type": "average_pool", "kernel": 15},
    {"type": "dense", "name": "last", "activation": "none"},
]
SPOTTER = validate_model({"name": "spotter", "columns": 2, "input": {"size": SIZE, "crop": CROP}, "layers": LAYERS}, "")
COLOURS = {"green": 1, "red": 0}


def spotted(**corners):
    """Dark noise, with a bright patch of each colour at its (top, left) in the centre crop."""
    pixels = np.random.default_rng(list(str(corners).encode())).integers(0, 40, (SIZE, SIZE, 3), np.uint8)
    for colour, (top, left) in corners.items():
        pixels[4 + top : 4 + top + SPOT, 4 + left : 4 + left + SPOT, COLOURS[colour]] = 255
    return Image.fromarray(pixels)


@pytest.fixture
def spotter(tmp_path, monkeypatch):
    """Unit 0 of each layer fires for red, unit 2 for green, and the others never."""
    monkeypatch.chdir(tmp_path)
    first, second, last = np.zeros((4, 3, 3, 3)), np.zeros((4, 2, 3, 3)), np.zeros((2, 4, 2, 2))
    first[0, 0] = first[2, 1] = second[[0, 2], 0] = 1 / 9
    last[0, 2] = last[1, 0] = 1
    weights = {"conv1": (first, [-100] * 4), "conv2": (second, [0] * 4), "last": (last.reshape(2, -1), [0] * 2)}
    weights = {name: {"weight": np.float32(w), "bias": np.float32(b)} for name, (w, b) in weights.items()}
    Path("run").mkdir()
    names, mean = ["green", "red, crimson"], np.zeros((SIZE, SIZE, 3), np.float32)
    write_weights(Path("run/best.h5"), WeightsFile(SPOTTER, list(COLOURS), names, mean, weights))


def save_photos(split, colour, corners, folder=None):
    (folder := Path("photos", split, folder or colour)).mkdir(parents=True, exist_ok=True)
    for top, left in corners:
        spotted(**{colour: (top, left)} if colour else {}).save(folder / f"{colour}-{top}-{left}.png")


@pytest.fixture
def slides(monkeypatch):
    """The figures that are saved. Drawing one in full takes longer than all the rest, so they are drawn small."""
    figures, save = [], drawing.save_picture

    def save_small(figure, *where, **options):
        figures.append(figure)
        with rc_context({"savefig.dpi": 20}):
            save(figure, *where, **options)

    monkeypatch.setattr(drawing, "save_picture", save_small)
    return figures


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def pictures(figure):
    return [np.asarray(image.get_array()) for image in figure.axes[0].images]


def confusions(figure):
    """The numbers in the confusion matrix, by (label, prediction)."""
    return {
        text.get_position()[::-1]: int(text.get_text()) for text in figure.axes[1].texts if text.get_text().isdigit()
    }


def test_units_finds_a_planted_patch(spotter, monkeypatch):
    save_photos("train", "", [(number, 0) for number in range(20)], "green")
    save_photos("train", "red", [(9, 21)])
    save_photos("train", "green", [(0, 0), (15, 4)])
    save_photos("val", "red", [(3, 3)])
    found, patches = [], TopPatches.patches
    monkeypatch.setattr(TopPatches, "patches", lambda layer: found.extend(patches(layer)) or found)
    succeed("show", "units", "conv2", "--data", "photos", "--cpu", "--batch-size", 4)
    red, _, green, _ = found
    assert [len(unit) for unit in found] == [1, 0, 2, 0]
    for patch, channel in zip([*red, *green], [0, 1, 1], strict=True):
        bright = np.argwhere(patch[..., channel] > 200)
        assert (patch.shape, len(bright)) == ((8, 8, 3), SPOT**2)
        assert np.abs(bright.mean(axis=0) - 3.5).max() <= 1
    assert sum((patch == GREY).all(axis=2).any() for patch in green) == 1  # the corner's leaves the crop

    picture = np.asarray(Image.open("units-conv2.png").convert("RGB"), np.int64)
    is_red, is_green = ((picture[..., colour] > 200) & (picture.sum(axis=2) < 400) for colour in (0, 1))
    assert is_red.nonzero()[0].max() < is_green.nonzero()[0].min()  # column 0 is above column 1


def test_units_keeps_each_units_best_photos_in_memory_that_does_not_grow(tiny_set, tiny_run):
    probe, split = Probe(read_weights(tiny_run / "best.h5"), [CpuDevice()], 7), open_split(tiny_set, "train")
    stage = probe.stage_called("conv2")
    (layer,) = find_top_patches(probe, split, {stage: [1, 30]})
    assert layer.photos == 40
    (maps,) = probe.maps(np.stack([split.image(row) for row in range(40)]), [stage])
    assert layer.rows.tolist() == np.argsort(-maps[:, [1, 30]].max(axis=(2, 3)), axis=0, kind="stable")[:9].tolist()

    tracemalloc.start()
    for batch in range(500):
        layer.update(maps, range(40 * batch, 40 * batch + 40))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 40 * 500  # under a byte a photo


def test_focus_finds_a_planted_patch_and_follows_the_class(spotter, slides, monkeypatch):
    spotted(red=(4, 20)).save("one.png")
    spotted(red=(20, 6), green=(6, 17)).save("two.png")
    heats, overlay = [], GradCam.overlay
    monkeypatch.setattr(GradCam, "overlay", lambda cam: heats.append(cam.heat) or overlay(cam))
    succeed("show", "focus", "one.png", "--cpu")
    succeed("show", "focus", "two.png", "--cpu", "--class", "Crimson")
    succeed("show", "focus", "two.png", "one.png", "--cpu", "--class", "green", "--layer", "conv1")
    for slide, heat, corner in zip(slides, heats[:3], [(4, 20), (20, 6), (6, 17)], strict=True):
        middle = np.array(corner) + (SPOT - 1) / 2
        assert np.abs(np.argwhere(heat > 0.5).mean(axis=0) - middle).max() < 0.6
        drawn = pictures(slide)[1].astype(np.int64)
        reddest = np.argwhere(drawn[..., 0] - drawn[..., 1:].max(axis=2) > 40).mean(axis=0)
        assert np.abs(reddest * CROP / len(drawn) - 0.5 - middle).max() < 1
    assert not heats[3].any()
    assert texts(slides[-1]).count("no evidence\nfor it") == 1


def test_focus_draws_the_photos_that_can_be_read(spotter, slides):
    spotted(red=(4, 20)).save("good.png")
    Path("bad.jpg").write_text("not a photo")
    result = run("show", "focus", "bad.jpg", "good.png", "--cpu")
    assert (result.exit_code, "Cannot read bad.jpg" in result.stderr, "good.png" in texts(slides[-1])) == (
        1,
        True,
        True,
    )
    assert "in 1 photo(s)" in run("show", "focus", ".", "--cpu").stdout  # and not its own picture


@pytest.mark.parametrize("command", ["show focus", "predict --weights run/best.h5 --weights other.h5"])
@posix_only
def test_a_photo_is_read_once_so_it_may_come_through_a_pipe(command, spotter):
    shutil.copy("run/best.h5", "other.h5")
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"):
        with os.fdopen(writing, "wb") as pipe:
            spotted(red=(4, 20)).save(pipe, "JPEG")
        assert run(*command.split(), f"/dev/fd/{reading}", "--cpu").exit_code == 0


@pytest.mark.parametrize("split", ["val", "train"])
def test_mistakes_finds_planted_wrong_labels(split, spotter, slides):
    for name in ("train", "val"):
        for colour in COLOURS:
            save_photos(name, colour, [(place, 20 - place) for place in range(4, 12)] if name == split else [(20, 20)])
    save_photos(split, "red", [(12, 12), (0, 26)], "green")
    save_photos(split, "green", [(13, 13)], "red")
    printed = succeed("show", "mistakes", "--data", "photos", "--cpu", "--top", 14, "--split", split).stdout
    header, *rows = (line.split() for line in printed.splitlines())
    assert (header, len(rows)) == (["photo", "label", "prediction", "loss"], 3)
    assert sorted(row[:3] for row in rows[:3]) == [
        [str(Path(f"photos/{split}/green/red-0-26.png")), "green", "red"],
        [str(Path(f"photos/{split}/green/red-12-12.png")), "green", "red"],
        [str(Path(f"photos/{split}/red/green-13-13.png")), "red", "green"],
    ]
    assert rows[2][0].endswith("red-0-26.png")  # half of it is outside the pooling, so the net is less sure
    assert float(rows[2][3]) > 1
    assert confusions(slides[0]) == {(0, 0): 8, (0, 1): 2, (1, 0): 1, (1, 1): 8}
    assert f"{split}/red/\ngreen-13-13.png" in texts(slides[-1])


def outcomes(counts):
    labels, predictions = np.array(list(counts.elements())).T
    return Outcomes(labels, predictions[:, None], 30, np.arange(len(labels)), np.arange(len(labels)))


def test_a_long_path_keeps_its_end_on_two_lines(spotter, caplog):
    mistake = Mistake(f"{'deep/' * 9}café/photo.jpg", "a", "b", 1, 1, np.zeros((4, 4, 3), np.uint8))
    slide = draw_mistakes(Mistakes(["a", "b"], 2, outcomes(Counter([(0, 1)])), [mistake]), "net", "one photo")
    drawing.save_picture(slide.figure, Path("mistakes.png"))
    assert (slide.canvas.texts[-1].get_text(), caplog.text) == ("deep/deep/…deep/deep/café/\nphoto.jpg", "")


def test_a_prediction_outside_the_datas_classes_is_a_mistake_too(spotter, slides):
    save_photos("val", "green", [(5, 5), (6, 6)])
    save_photos("val", "red", [(7, 7)], "green")
    succeed("show", "mistakes", "--data", "photos/val", "--cpu")
    assert confusions(slides[0]) == {(0, 0): 2, (0, 1): 1}
    assert [text.get_text() for text in slides[0].axes[1].texts[-2:]] == ["green", "(another)"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [4, 24])
def test_classes_that_begin_alike_or_have_no_font_can_be_told_apart(count, tmp_path):
    keys = [
        "sick, early",
        "sick, late",
        "n1",
        "\U00030000",
        *(f"A rather long species name {n}" for n in range(20)),
    ]
    names = short_names(keys, [key if key != "n1" else "tench, Tinca tinca" for key in keys])[:count]
    counts = Counter((label, 0) for label in range(count)[:16])
    figure = draw_mistakes(Mistakes(names, count, outcomes(counts), []), "net", "some photos").figure
    drawing.save_picture(figure, tmp_path / "mistakes.png")
    rows = [text.get_text() for text in figure.axes[1].texts if text.get_position()[0] < 0]
    assert len(set(rows)) == min(count, 15)
    assert names[:3] == ["sick, early", "sick, late", "tench"]


def test_many_classes_get_their_most_confused_pairs():
    counts = Counter(
        {(label, label): 50 for label in range(30)} | {(label, 29 - label): label for label in range(1, 30)}
    )
    mistakes = Mistakes([f"c{label}" for label in range(30)], 30, outcomes(counts), [])
    figure = draw_mistakes(mistakes, "net", "some photos").figure
    pairs = [text.get_text() for text in figure.axes[1].texts if "→" in text.get_text()]
    assert pairs == [f"c{label} → c{29 - label}" for label in range(29, 14, -1)]


@pytest.mark.parametrize("flags", [(), ("--seed", 5, "--batch-size", 7, "--balance"), ("--without", "crops")])
def test_batch_shows_what_the_network_was_given(flags, tiny_set, tmp_path, monkeypatch, slides):
    given, plans, train, route = [], [], Network.train, ImageCache.route

    def watch(network, batch, step, *rest):
        train(network, batch, step, *rest)
        views, crops = batch.views, network.input_stage.images[0].value.copy()
        (rows,) = (plan.rows for plan in plans if plan.views is views)
        given.extend(zip(rows, views.top, views.left, views.mirror, crops, strict=False))

    monkeypatch.setattr(Network, "train", watch)
    monkeypatch.setattr(ImageCache, "route", lambda cache, plan: plans.append(plan) or route(cache, plan))
    succeed(*train_words(tiny_set, tmp_path, "--epochs", 6, *flags))
    file, split = read_weights(tmp_path / "last.h5"), open_split(tiny_set, "train")
    succeed("show", "batch", "--weights", tmp_path / "last.h5", "--data", tiny_set, "--out", tmp_path / "batch.png")
    epochs = [text.partition(",")[0] for text in texts(slides[-1]) if text.startswith("epoch")]
    assert epochs == [f"epoch {epoch}" for epoch in range(1, 7)] * 3
    drawn = iter(pictures(slides[-1]))
    for row, *_ in given[:3]:
        np.testing.assert_array_equal(next(drawn), split.image(row))
        turns = [turn for number, *turn in given if number == row][:6]
        for pixels, (top, left, mirror, crop) in zip(islice(drawn, 6), turns, strict=True):
            mean = file.mean[top : top + 24, left : left + 24][:, :: -1 if mirror else 1]
            np.testing.assert_allclose(pixels, (crop * 64 + mean).clip(0, 255), atol=0.51)


def test_batch_needs_no_run(tiny_set, tiny_run, tmp_path, monkeypatch, slides):
    monkeypatch.chdir(tmp_path)
    assert "Give --model" in refusal("show", "batch", "--data", tiny_set)
    assert "a new run would draw" in succeed("show", "batch", "--data", tiny_set, "--model", TINY_FILE).stdout
    assert sum(text.startswith("(epoch 5)") for text in texts(slides[-1])) == 3  # tiny.toml has four
    assert "the run draws" in succeed("show", "batch", "--data", tiny_set, "--weights", tiny_run / "best.h5").stdout


def test_maps_keeps_the_columns_apart(spotter):
    for colour in COLOURS:
        spotted(**{colour: (10, 10)}).save("photo.png")
        for flags, name in (((), "maps.png"), (("--layer", "conv2"), "maps-conv2.png")):
            assert f"The prediction is {colour}" in succeed("show", "maps", "photo.png", "--cpu", *flags).stdout
            picture = np.asarray(Image.open(name).convert("RGB"), np.int64)[:, 330:]
            rows = (np.abs(picture - (252, 254, 164)).max(axis=2) < 4).nonzero()[0]  # the colour of the peak
            middle = (len(picture) + 140) / 2
            assert rows.max() < middle if colour == "red" else rows.min() > middle


@pytest.mark.parametrize(
    "model", [ZOO["odd"], ZOO["local"], ZOO["one-column"], TINY_MODERN], ids=lambda model: model.name
)
@posix_only
def test_any_model_can_be_drawn_and_names_stay_text(model, tmp_path, monkeypatch, slides):
    monkeypatch.chdir(tmp_path)
    save_random_weights(Path("w.h5"), model, ["$\\a$", "b\x1b[2J"])
    spotted().save(photo := "$\\b$.png")
    for seed, folder in enumerate(("train/$\\a$", "train/b\x1b[2J", "val/$\\a$")):
        Path("photos", folder).mkdir(parents=True)
        scene(seed).save(Path("photos", folder, photo))
    last, data = model.layers[-1].name, ("--data", "photos")
    views = [
        ("maps", photo),
        ("maps", photo, "--layer", last),
        ("focus", photo),
        ("units", last, *data),
        ("mistakes", *data),
    ]
    for view in views:
        assert "\x1b" not in succeed("show", *view, "--weights", "w.h5", "--cpu").output
        assert any("\\$\\a\\$" in text or "b\\x1b" in text for text in texts(slides[-1])), view


def test_the_last_layers_units_are_named_and_so_are_the_runs_ideas(tiny_set, tmp_path, monkeypatch, slides):
    monkeypatch.chdir(tmp_path)
    succeed(*train_words(tiny_set, "run", "--steps", 1, "--without", "lrn", "--activation", "tanh"))
    spotted().save("photo.png")
    succeed("show", "maps", "photo.png", "--layer", "fc8", "--cpu")
    model = load("run/last.h5", "cpu")
    logits = zip(model.classes, model.activations("photo.png", "fc8")[0], strict=True)
    assert {f"{name}\n{logit:.2f}" for name, logit in logits} < set(texts(slides[-1]))
    assert any("tiny (without lrn, with tanh)" in text for text in texts(slides[-1]))


def test_two_gpus_draw_the_same(spotter, slides, gpus, monkeypatch):
    spotted(red=(20, 6), green=(6, 17)).save("photo.png")
    found, maps = [], Probe.maps
    monkeypatch.setattr(Probe, "maps", lambda *given: found.append(maps(*given)) or found[-1])
    for devices in (("--cpu",), ("--gpus", *gpus)):
        succeed("show", "maps", "photo.png", *devices)
    for on_cpu, on_gpus in zip(*found, strict=True):
        np.testing.assert_allclose(on_gpus, on_cpu, rtol=1e-5, atol=1e-4)


def test_mistakes_in_the_command(spotter, tiny_set):
    spotted().save("photo.png")
    shutil.copy("photo.png", "units-conv1.png")
    for words, cause in [
        ("maps gone.jpg", "Cannot read gone.jpg"),
        ("maps photo.png --layer conv9", "Choose from: conv1, pool1, conv2, pool2, last."),
        ("maps photo.png --out photo.png", "did not draw"),
        ("units conv1", "did not draw"),
        ("units conv2 --units 2-4", "no unit 4. Choose from 0 to 3"),
        ("units conv2 --units 3-1", "not a list of units"),
        (f"units conv2 --data {tiny_set}", "takes 40-pixel images"),
        ("focus photo.png --class gren", "The nearest are: green."),
        ("focus photo.png --layer last", "no maps"),
        (f"mistakes --data {tiny_set.parent / 'photos'}", "different classes"),
    ]:
        assert cause in refusal("show", *words.split(), "--cpu")
    assert "Give one of them" in refusal("show", "batch", "--model", "mini", "--weights", "run/best.h5")
    assert Path("units-conv1.png").read_bytes() == Path("photo.png").read_bytes()


def test_a_class_is_found_by_any_of_its_names():
    keys, names = ["n1", "n2", "cafe\u0301"], ["crane", "crane, Grus grus", "cafe\u0301"]
    assert [find_class(name, keys, names) for name in ("n1", "grus GRUS", "Café")] == [0, 1, 2]
    with pytest.raises(AlexNetError, match=r"Give one's key: n1 \(crane\), n2"):
        find_class("crane", keys, names)
