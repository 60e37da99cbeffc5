"""Images of more than 8 bits have one scale in a set, which the weights keep."""

import io
import json

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.special import softmax

from alexnet_cupy import AlexNetError, load
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset import packing
from alexnet_cupy.pipelines.dataset.prepare import prepare
from tests.commands import refusal, succeed, train_words
from tests.nets import TINY, assert_close, save_random_weights
from tests.pipelines.photos import encode, scene, write_tree


def exposure(seed, peak):
    levels = np.asarray(scene([seed, peak], 28).convert("L"), float)
    return (levels / levels.max() * peak).astype(np.uint16)


def png(samples):
    return encode(Image.fromarray(samples), "PNG")


def tiff(samples, **options):
    tifffile.imwrite(stream := io.BytesIO(), samples, **options)
    return stream.getvalue()


def exposures(save=png, **peaks):
    return {name: {f"{name}-{n}.png": save(exposure(n, peak)) for n in range(6)} for name, peak in peaks.items()}


def stored(folder):
    splits = [open_split(folder, split) for split in ("train", "val")]
    return {name: split.image(i)[..., 0] for split in splits for i, name in enumerate(split.names)}


@pytest.mark.parametrize(
    "save", [png, lambda samples: tiff(np.dstack([samples] * 3), photometric="rgb")], ids=["grey", "colour"]
)
def test_one_scale_serves_the_set_and_a_hot_pixel_does_not_move_it(save, tmp_path):
    hot = exposure(0, 1000)
    hot[5, 5] = hot[:, 20] = 20000
    hot[10:15, 10:15] = 65535
    tree = exposures(save, dim=1000, bright=4000) | {"dim/hot.png": save(hot)}
    prepare(write_tree(tmp_path / "source", tree), tmp_path / "set", 28)
    images = stored(tmp_path / "set")
    assert np.array_equal(images["dim-1.png"], exposure(1, 1000) >> 4)
    assert np.array_equal(images["bright-1.png"], exposure(1, 4000) >> 4)
    assert np.array_equal(images["hot.png"], np.minimum(hot >> 4, 255))


@pytest.mark.parametrize(("value", "spoilt"), [(-9999, 6), (-3.4e38, 6), (500, 1)])
def test_nor_does_a_mark_for_no_data_or_one_wild_image(value, spoilt, tmp_path):
    images = [np.float32(exposure(n, 1000) / 1000) for n in range(6)]
    for image in images[:spoilt]:
        image[:5, :5] = value
    prepare(
        write_tree(tmp_path / "source", {f"a/{n}.tif": tiff(image) for n, image in enumerate(images)}),
        tmp_path / "set",
        28,
    )
    assert open_split(tmp_path / "set", "train").sample_ranges == {"float": (0, 1)}


def test_floats_have_a_scale_of_their_own(tmp_path):
    floats = exposures(lambda samples: tiff(np.float32(samples / 100 + 500)), low=1000, high=4000)
    prepare(write_tree(tmp_path / "source", floats | exposures(other=3999)), tmp_path / "set", 28)
    images = stored(tmp_path / "set")
    assert images["low-0.png"].max() < 70 < 240 < min(images["high-0.png"].max(), images["other-0.png"].max())


def test_a_brighter_image_redoes_the_shards_of_an_unfinished_set(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "IMAGES_PER_SHARD", 4)
    source = write_tree(tmp_path / "source", exposures(a=1000, b=900))
    prepare(source, tmp_path / "set", 28)
    (tmp_path / "set/index.h5").unlink()
    prepare(write_tree(source, exposures(z=4000)), tmp_path / "set", 28)
    assert np.array_equal(stored(tmp_path / "set")["a-1.png"], exposure(1, 1000) >> 4)


@pytest.mark.parametrize("command", ["train", "adapt"])
def test_the_weights_keep_the_scale(command, tiny_run, tmp_path):
    photos, run = write_tree(tmp_path / "photos", exposures(dim=1000, bright=4000)), tmp_path / "run"
    if command == "train":
        succeed(*train_words(photos, run, "--epochs", 2))
    else:
        succeed("adapt", "--cpu", "--weights", tiny_run / "best.h5", "--data", photos, "--run", run)
    weights, dim = run / "best.h5", write_tree(tmp_path / "new", exposures(dim=900))
    model = load(weights, "cpu")
    expected = model.predict(np.uint8(exposure(0, 900) >> 4))[0]
    assert np.array_equal(model.predict(dim / "dim/dim-0.png")[0], expected)
    assert not np.allclose(model.predict(np.uint8(exposure(0, 900) >> 2))[0], expected, atol=1e-4)

    [printed] = json.loads(succeed("predict", dim / "dim/dim-0.png", "--cpu", "--weights", weights, "--json").stdout)
    succeed("eval", "--cpu", "--weights", weights, "--data", dim, "--predictions", tmp_path / "a.csv")
    scored = float((tmp_path / "a.csv").read_text("utf-8").splitlines()[1].split(",")[3])
    assert [printed["predictions"][0]["probability"], scored] == pytest.approx([expected.max()] * 2, abs=1e-5)

    prepare(dim, tmp_path / "set", 28)
    assert "scaled otherwise" in refusal("eval", "--cpu", "--weights", weights, "--data", tmp_path / "set")
    for name in ("net.onnx", "net.safetensors"):
        succeed("export", "--weights", weights, "--out", tmp_path / name)
        succeed("import", tmp_path / name, "--out", again := tmp_path / f"{name}.h5")
        assert read_weights(again).sample_ranges == {"integer": (0, 4095)}


@pytest.mark.parametrize("layout", ["contig", "separate"])
def test_a_tiff_of_13_bands_is_named_as_such(layout, tmp_path):
    bands = tiff(np.zeros((13, 13, 13), np.uint16), photometric="minisblack", planarconfig=layout)
    with pytest.raises(AlexNetError, match="TIFF with 13 band"):
        prepare(
            write_tree(tmp_path / "source", {f"{c}/{n}.tif": bands for c in "ab" for n in range(2)}), tmp_path / "set"
        )


def greys(folder, peak, save=png):
    """Twelve files in two classes, and new ones for each peak."""
    return write_tree(folder, {f"{'ab'[n % 2]}/{n}.png": save(exposure(n, peak)) for n in range(12)})


def test_init_and_adapt_keep_the_nets_range_and_its_memory_of_its_photos(tmp_path):
    photos, run = greys(tmp_path / "12-bit", 4000), tmp_path / "run"
    succeed(*train_words(photos, run, "--epochs", 1))
    dimmer = greys(tmp_path / "10-bit", 1000)
    succeed(*train_words(dimmer, tmp_path / "tuned", "--init", run, "--epochs", 1))
    succeed("adapt", "--cpu", "--weights", run, "--data", dimmer, "--run", tmp_path / "adapted")
    for later in (tmp_path / "tuned", tmp_path / "adapted"):
        assert read_weights(later / "best.h5").sample_ranges == {"integer": (0, 4095)}
        assert json.loads(succeed("eval", "--cpu", "--weights", later, "--data", photos, "--json").stdout)["seen"] == 10

    prepare(dimmer, tmp_path / "set", 28)
    assert "scaled otherwise" in refusal(*train_words(tmp_path / "set", tmp_path / "no", "--init", run))


@pytest.mark.parametrize(
    ("save", "learnt", "given", "white"),
    [
        (png, 4000, 16000, 16383),
        (png, 4000, 60000, 65535),
        (lambda samples: tiff(np.float32(samples / 1000)), 1000, 60000, 255),
        (lambda samples: tiff(np.dstack([samples] * 3), photometric="rgb"), 1000, 4000, 4095),
    ],
    ids=["14 bits", "16 bits", "floats", "colour"],
)
def test_files_far_outside_it_are_refused_with_a_range_that_works(save, learnt, given, white, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeed(*train_words(greys(tmp_path / "first", learnt, save), "run", "--epochs", 1))
    photos = greys(tmp_path / "second", given, save)
    for words in (
        ["eval", "--data", photos],
        ["predict", photos / "a/0.png"],
        ["show", "maps", photos / "a/0.png"],
        ["train", "--init", "run", "--data", photos, "--epochs", 1, "--run", "tuned"],
        ["adapt", "--weights", "run", "--data", photos, "--run", "adapted"],
    ):
        assert f"--sample-range 0 {white}." in refusal(*words, "--cpu")
        succeed(*words, "--cpu", "--sample-range", 0, white)
    with pytest.raises(AlexNetError, match="do not fit"):
        load("run", "cpu").predict(photos / "a/0.png")
    assert len(load("tuned", "cpu").predict(photos)) == len(load("run", "cpu", (0, white)).predict(photos)) == 12
    assert "another --sample-range" in refusal(*train_words("first", "run", "--sample-range", 0, white))


def test_so_are_training_photos_that_it_would_leave_all_but_black(tmp_path):
    succeed(*train_words(greys(tmp_path / "16-bit", 60000), tmp_path / "run", "--steps", 0))
    words = train_words(greys(tmp_path / "12-bit", 4000), tmp_path / "tuned", "--init", tmp_path / "run", "--steps", 0)
    assert "--sample-range 0 4095" in refusal(*words)
    succeed(*words, "--sample-range", 0, 65535)
    assert "Give black and then white" in refusal(*words, "--sample-range", 9, 9)


@pytest.mark.parametrize(
    ("learnt", "given", "own", "nets"),
    [
        (lambda s: png(s * 16), png, "0 4095", "0 65535"),
        (lambda s: tiff(np.float32(s / 16)), lambda s: tiff(np.float32(s / 4000)), "0 1", "0 255"),
        (png, lambda s: tiff(np.int16(s // 2) - 1000), "-1000 999", "0 4095"),
    ],
    ids=["12 bits for 16", "0..1 for 0..255", "signed"],
)
def test_eval_refuses_photos_that_would_be_mostly_black(learnt, given, own, nets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeed(*train_words(greys(tmp_path / "first", 4000, learnt), "run", "--steps", 0))
    words = ["eval", "--cpu", "--data", greys(tmp_path / "second", 3999, given)]
    assert f"{own}. To keep the net's scale, give --sample-range {nets}." in refusal(*words)
    succeed(*words, "--sample-range", *nets.split())
    if own == "0 1":
        assert "--sample-range 0 1." in refusal("predict", "--cpu", "second/a/0.png")


def test_a_given_range_may_be_a_narrow_window(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos, window = greys(tmp_path / "scans", 4000), ["--sample-range", 1000, 1255]
    succeed(*train_words(photos, "run", "--epochs", 1, *window))
    for words in (["eval"], ["predict", photos], ["adapt", "--weights", "run", "--data", photos, "--run", "b"]):
        assert "give --sample-range 1000 1255." in refusal(*words, "--cpu")
        succeed(*words, "--cpu", *window)
    model, clipped = load("run", "cpu", (1000, 1255)), np.uint8(exposure(0, 4000).clip(1000, 1255) - 1000)
    assert np.array_equal(model.predict(photos / "a/0.png"), model.predict(clipped))


def test_a_net_with_no_range_sees_a_file_alike_in_any_company_or_refuses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_random_weights(tmp_path / "net.h5", TINY, ["a", "b"])
    model, net = load("net.h5", "cpu"), ["--cpu", "--weights", "net.h5"]
    dim, bright = greys(tmp_path / "dim", 4000), greys(tmp_path / "bright", 60000)
    line = np.zeros((28, 28), np.uint16)
    line[:, 9] = 2000  # which is too thin to count in a set's range
    write_tree(dim, {"a/0.png": png(line)})
    expected = model.predict(np.uint8(line >> 4))[0]
    assert np.array_equal(model.predict(dim / "a/0.png")[0], expected)
    succeed("eval", *net, "--data", dim, "--predictions", "a.csv")
    assert float((tmp_path / "a.csv").read_text("utf-8").splitlines()[1].split(",")[3]) == pytest.approx(
        max(expected), 1e-5
    )
    succeed("features", dim, *net, "--fit", "crop", "--layers", "fc8")
    with h5py.File("features.h5") as file:
        assert softmax(file["features/fc8"][0]) == pytest.approx(expected, 1e-5)

    for command in ("features", "predict"):
        assert "--sample-range 0 65535" in refusal(command, dim, bright, *net)
    with pytest.raises(AlexNetError, match="differ in their range"):
        model.features(Image.open(folder / "a/0.png") for folder in (dim, bright))
    assert_close(
        load("net.h5", "cpu", (0, 65535)).predict([dim, bright])[0], model.predict(np.uint8(line >> 8))[0], 1e-5
    )
