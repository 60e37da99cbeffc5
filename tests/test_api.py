from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from alexnet_cupy import AlexNetError, load
from alexnet_cupy.inference.classifier import Classifier
from alexnet_cupy.models.reading import validate_model
from tests.nets import CLASSES, TINY, assert_close, devices_for, save_random_weights
from tests.pytorch_reference import Reference
from tests.zoo import ZOO

TEN_CROPS = [(*corner, mirror) for corner in [(0, 0), (0, 4), (4, 0), (4, 4), (2, 2)] for mirror in (False, True)]


def squares(count, size=28):
    return np.random.default_rng(1).integers(0, 256, (count, size, size, 3), np.uint8)


@pytest.fixture
def weights(tmp_path):
    save_random_weights(tmp_path / "w.h5", TINY)
    return tmp_path / "w.h5"


@pytest.mark.parametrize("place", ["cpu", "gpu"])
def test_predict_and_features_match_pytorch(place, tmp_path, request):
    file, images = save_random_weights(tmp_path / "w.h5", TINY), squares(19)
    model = load(str(tmp_path / "w.h5"), "cpu" if place == "cpu" else request.getfixturevalue("gpus")[1])
    reference = Reference(TINY, file.weights, file.mean)
    assert model.classes == file.classes
    assert_close(model.predict(images[:3], crops=10), reference.probabilities(images[:3], TEN_CROPS), 1e-5)
    assert_close(model.predict(images), reference.probabilities(images, [(2, 2, False)]), 1e-5)
    assert_close(model.features(images), reference.last_dense_input.detach().numpy() / 0.75, 1e-5)


def test_the_callers_current_card_stays(weights, machine):
    load(weights, 1).predict(squares(1))
    assert machine.gpu == 0


@pytest.mark.parametrize("place", ["two cpus", "two gpus"])
@pytest.mark.parametrize("name", ["odd", "local", "late-meeting", "one-column"])
def test_features_of_any_network_on_two_devices(name, place, tmp_path, request):
    file, (size, crop) = save_random_weights(tmp_path / "w.h5", ZOO[name]), (ZOO[name].input.size, ZOO[name].input.crop)
    reference, images, corner = Reference(file.model, file.weights, file.mean), squares(5, size), (size - crop) // 2
    reference.probabilities(images, [(corner, corner, False)])
    found = Classifier(file, devices_for(place, request), batch_size=3).features(images)
    assert_close(found, reference.last_dense_input.detach().numpy(), 1e-5)


def test_every_kind_of_image_gives_the_same(weights, tmp_path):
    model, pixels = load(weights, "cpu"), np.concatenate(squares(2, 50), axis=1)
    (photo := Image.fromarray(pixels)).save(path := tmp_path / "photo.png")
    kinds = [path, str(path), photo, pixels, np.asarray(photo.convert("RGBA"))]
    assert_close(model.predict(iter(kinds)), model.predict([photo]).repeat(5, axis=0), 1e-6)
    assert [model.predict(alone).shape for alone in (*kinds, pixels[..., 0])] == [(1, CLASSES)] * 6
    assert (model.predict([]).shape, model.features([]).shape) == ((0, CLASSES), (0, 64))


def test_a_model_that_squashes_sees_the_whole_photo(weights, tmp_path):
    squashing = TINY.model_copy(update={"input": TINY.input.model_copy(update={"resize": "squash"})})
    save_random_weights(tmp_path / "squash.h5", squashing)
    wide = Image.fromarray(np.concatenate(squares(3), axis=1))
    squashed = wide.resize((28, 28), Image.Resampling.BILINEAR)
    assert_close(load(tmp_path / "squash.h5", "cpu").predict(wide), load(weights, "cpu").predict(squashed), 0)


def test_the_whole_fit_sees_every_pixel_and_scales_only_other_sizes(weights):
    model, stimulus = load(weights, "cpu"), squares(1, 24)[0]
    framed, margins = np.pad(stimulus[1:-1, 1:-1], ((1, 1), (1, 1), (0, 0))), np.pad(stimulus, ((2, 2), (2, 2), (0, 0)))
    assert np.abs(np.subtract(*model.activations([stimulus, framed], "conv1", fit="whole"))).max() > 0.1
    wide = Image.fromarray(np.concatenate(squares(3), axis=1))
    for method in (model.predict, model.features, model.saliency, partial(model.activations, layer="pool1")):
        assert_close(method(stimulus, fit="whole"), method(margins), 0)
        assert_close(
            method(wide, fit="whole"), method(wide.resize((24, 24), Image.Resampling.BILINEAR), fit="whole"), 0
        )


@pytest.mark.parametrize("place", ["cpu", "gpu"])
def test_floats_are_not_rounded(place, tmp_path, request):
    file, images = save_random_weights(tmp_path / "w.h5", TINY), squares(3) * 0.997 + 0.25
    model = load(tmp_path / "w.h5", "cpu" if place == "cpu" else request.getfixturevalue("gpus")[0])
    reference = Reference(TINY, file.weights, file.mean)
    assert_close(model.predict(images, crops=10), reference.probabilities(images, TEN_CROPS), 1e-5)
    expected = reference.probabilities(images, [(2, 2, False)])
    assert_close(model.predict(images[:, 2:26, 2:26], fit="whole"), expected, 1e-5)
    assert np.abs(model.predict(images.round().astype(np.uint8)) - expected).max() > 1e-4


def test_floats_are_scaled_as_bytes_are_and_may_be_grey_black_or_a_little_outside(weights):
    model, large = load(weights, "cpu"), np.concatenate(squares(2, 50), axis=1)
    conv1 = partial(model.activations, layer="conv1")
    for fit in ("crop", "whole"):
        assert_close(conv1(large / 1.0, fit=fit), conv1(large, fit=fit), 0.02)  # bytes are rounded after scaling
    grey, black = squares(1)[0, ..., 0], np.zeros((28, 28, 3), np.uint8)
    assert_close(conv1([grey / 1.0, black / 1.0, grey]), conv1([grey, black, grey]), 0)
    assert_close(conv1(np.stack([black + 1.0, black + 9.0])), conv1([black + 1, black + 9]), 0)
    assert model.predict(grey * 1.02 - 2).shape == (1, CLASSES)


def test_threads_may_share_a_model(weights):
    model, images = load(weights, "cpu"), squares(40)
    with ThreadPoolExecutor(4) as threads:
        assert_close(np.concatenate(list(threads.map(model.predict, images))), model.predict(images), 1e-5)


def test_bad_input(weights, tmp_path):
    model = load(weights, "cpu")
    linear = {"name": "linear", "input": {"size": 8, "crop": 8}, "layers": [TINY.layers[-1]]}
    save_random_weights(tmp_path / "linear.h5", validate_model(linear, "a test"))
    for call, cause in [
        (lambda: load(weights, "cuda"), "There is no device 'cuda'"),
        (lambda: load(tmp_path / "gone.h5", "cpu"), "no weights file"),
        (lambda: model.predict(squares(1), crops=5), "Give 1 or 10"),
        (lambda: model.predict(squares(1) / 255), "looks like 0..1"),
        (lambda: model.predict([squares(1)[0] / 58 - 2.1]), "or normalised"),
        (lambda: model.predict(squares(1) - 120.0), "subtract no mean"),
        (lambda: model.predict(squares(1) * np.nan), "from nan to nan"),
        (lambda: model.predict(squares(1).astype(int)), "int64 array"),
        (lambda: model.predict(squares(1), fit="squash"), 'Give "crop" or "whole"'),
        (lambda: model.predict(squares(1), crops=10, fit="whole"), "one or the other"),
        (lambda: model.activations(squares(1), ["conv1", "pool9"]), "pool9. Choose from: conv1, norm1, pool1,"),
        (lambda: model.predict(squares(1).transpose(0, 3, 1, 2)), r"shape \(3, 28, 28\)"),
        (lambda: model.predict([None]), "NoneType"),
        (lambda: model.predict(None), "NoneType"),
        (lambda: model.predict(BytesIO()), "BytesIO"),
        (lambda: model.predict(np.array(3)), r"shape \(\)"),
        (lambda: load([weights]), "one weights file"),
        (lambda: model.predict(["gone.jpg"]), "Cannot read gone.jpg"),
        (lambda: load(tmp_path / "linear.h5", "cpu").features(squares(1)), "no hidden layer"),
    ]:
        with pytest.raises(AlexNetError, match=cause):
            call()
