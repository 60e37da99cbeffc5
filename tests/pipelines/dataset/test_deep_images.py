"""Images of more than 8 bits have one scale in a set, which the weights keep."""

import io
import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from alexnet_cupy import AlexNetError, load
from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset import packing
from alexnet_cupy.pipelines.dataset.prepare import prepare
from tests.commands import refusal, succeed, train_words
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
    prepare(write_tree(tmp_path / "source", floats | exposures(other=4000)), tmp_path / "set", 28)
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
    scored = float((tmp_path / "a.csv").read_text().splitlines()[1].split(",")[3])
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
