"""`reference.py` against the fast path, and as a student uses it."""

import re
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from alexnet_cupy import reference
from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.backends.philox import Purpose, philox
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.inference.classifier import Classifier
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.models.weights import initial_weights
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from tests.nets import CLASSES, assert_close, build, changes, logits, mapped, random_batch, random_mean, train

SOURCE = Path(reference.__file__)


@pytest.fixture(scope="module")
def drawn_set(tmp_path_factory):
    return synthetic_set(tmp_path_factory.mktemp("drawn"), size=64, train=2, val=1)


class FastPathsDropout:
    """Stands for a generator, and draws what the fast path does at this step with seed 0."""

    def __init__(self, step):
        self.step, self.layers = step, count()

    def random(self, shape):
        quads, images = np.arange(shape[1] // 4), np.arange(shape[0])[:, None]
        return philox((0, Purpose.DROPOUT), quads, images, self.step, next(self.layers)).reshape(shape) / 2**32


def as_pairs(weights):
    return {name: (arrays["weight"], arrays["bias"]) for name, arrays in weights.items()}


def by_name(pairs):
    return {name: {"weight": w, "bias": b} for name, (w, b) in pairs.items()}


def crops_of(model, batch):
    views, crop, crops = batch.views, model.input.crop, []
    for n, image in enumerate(batch.pixels - np.float64(random_mean(model))):
        region = image[views.top[n] :, views.left[n] :][:crop, :crop]
        crops.append((np.fliplr(region) if views.mirror[n] else region) + views.lighting[n])
    return np.transpose(crops, (0, 3, 1, 2))


def both_paths(preset):
    model = read_model(preset)
    start, batch = mapped(np.float64, initial_weights(model, CLASSES, 0)), random_batch(model, CLASSES, 2)
    network = build(model, [CpuDevice("fp64")], 2, weights=start)
    return network, batch, getattr(reference, preset)(CLASSES), as_pairs(start), crops_of(model, batch)


@pytest.mark.parametrize("preset", ["mini", "alexnet"])
def test_logits_and_gradients_are_the_fast_paths(preset):
    network, batch, net, weights, crops = both_paths(preset)
    assert_close(reference.forward(net, weights, crops)[0], logits(network, batch), 1e-12)

    outputs, tape = reference.forward(net, weights, crops, FastPathsDropout(0))
    gradients = reference.backward(net, tape, reference.softmax_loss_backward(outputs, batch.labels))
    train(network, batch, 0)
    assert_close(by_name(gradients), network.read("gradient"), 1e-10)


def test_its_steps_are_the_fast_paths():
    network, batch, net, weights, crops = both_paths("mini")
    start, velocity = by_name(weights), {}
    for step, rate in enumerate([0.01, 0.01, 0.002]):
        loss = reference.train_step(net, weights, velocity, (crops, batch.labels), rate, FastPathsDropout(step))
        assert loss == pytest.approx(train(network, batch, step, rate).mean_loss, rel=1e-10)
    assert_close(changes(by_name(weights), start), changes(network.read(), start), 1e-10)


@pytest.mark.parametrize("preset", ["mini", "alexnet"])
def test_it_starts_and_is_scheduled_as_the_preset_is(preset):
    model, net = read_model(preset), getattr(reference, preset)(100)
    ours, theirs = by_name(reference.initial_weights(net, np.random.default_rng(0))), initial_weights(model, 100, 0)
    for name in theirs:
        assert ours[name]["weight"].std() == pytest.approx(theirs[name]["weight"].std(), rel=0.04)
        assert np.array_equal(ours[name]["bias"], theirs[name]["bias"])
    recipe = model.training
    assert (net.batch_size, net.epochs, net.rate) == (recipe.batch_size, recipe.epochs, recipe.learning_rate)
    assert net.milestones == recipe.milestones


def test_ten_crops_give_the_fast_paths_probabilities():
    model, keys = read_model("mini"), list("abcdefg")
    weights, mean, photos = initial_weights(model, 7, 0), random_mean(model), random_batch(model, 7, 1).pixels
    weights["fc8"]["weight"] *= 100  # or every crop would give a seventh for each class
    expected = Classifier(WeightsFile(model, keys, keys, mean, weights), [CpuDevice()]).probabilities(photos, 10)
    found = reference.predict(reference.mini(7), as_pairs(weights), (photos[0] - mean).transpose(2, 0, 1))
    assert_close(found, expected[0], 1e-5)


def test_augmentation_takes_every_crop_both_ways_and_lights_along_the_components():
    image, random = np.arange(48.0).reshape(3, 4, 4), np.random.default_rng(0)
    unlit = {reference.augment(image, 3, np.zeros(3), np.eye(3), random).tobytes() for _ in range(200)}
    crops = [image[:, y : y + 3, x : x + 3] for y in (0, 1) for x in (0, 1)]
    assert unlit == {view.tobytes() for crop in crops for view in (crop, crop[..., ::-1])}

    values, vectors = np.array([900.0, 100, 4]), np.linalg.qr(random.normal(size=(3, 3)))[0]
    shifts = np.array([reference.augment(np.zeros((3, 1, 1)), 1, values, vectors, random).ravel() for _ in range(2000)])
    assert (shifts @ vectors).std(axis=0) == pytest.approx([3, 1, 0.2], rel=0.06)


def test_it_reads_a_prepared_set_as_the_product_does(drawn_set):
    split, (images, labels) = open_split(drawn_set, "train"), reference.read_split(drawn_set, "train")
    assert np.array_equal(images.transpose(0, 2, 3, 1), [split.image(row) for row in range(len(split))])
    assert np.array_equal(labels, split.labels)


def test_it_learns(tmp_path, capsys, monkeypatch):
    """A shallower net of the same layers, since `mini` takes minutes."""
    r, net = reference, reference.mini(classes=8)
    net.batch_size, net.epochs, net.rate, net.milestones = 16, 8, 0.01, (6,)
    net.layers = [
        *(r.CONV("conv1", 16, 3, 5, 5, pad=(0, 0), stride=3, std="he"), r.RELU(), r.LRN(k=1, alpha=0.01), r.POOL()),
        *(r.COLUMN_CONV("conv2", 32, 8, 3, 3, pad=(1, 1), std="he"), r.RELU(), r.POOL(size=8)),
        *(r.DENSE("fc6", 128, 32, std="he"), r.RELU(), r.DROPOUT(), r.DENSE("fc8", 8, 128)),
    ]
    monkeypatch.setattr(reference, "mini", lambda classes: net)
    reference.train(synthetic_set(tmp_path, size=64, train=60, val=5))
    losses, errors = np.array(re.findall(r"loss (\S+) .* (\S+)%", capsys.readouterr().out), float).T
    assert losses[-1] < 0.75 * losses[0]
    assert errors[-1] < 60  # chance is 87.5


def run_copy(folder, *words, right="", wrong=""):
    """With the product's name taken, so that an import of it would fail."""
    assert right in SOURCE.read_text(encoding="utf-8")
    (folder / "reference.py").write_text(SOURCE.read_text(encoding="utf-8").replace(right, wrong), encoding="utf-8")
    (folder / "alexnet_cupy.py").write_text("raise ImportError")
    return subprocess.run([sys.executable, "reference.py", *words], cwd=folder, capture_output=True, text=True)


def test_a_copy_trains_on_its_own(drawn_set, tiny_set, tmp_path):
    assert "epoch 2  loss" in run_copy(tmp_path, drawn_set, right="epochs=20", wrong="epochs=2").stdout
    assert "28-pixel images" in run_copy(tmp_path, tiny_set).stderr
    assert "Give the folder" in run_copy(tmp_path, "nowhere").stderr


def test_the_gradient_check_finds_a_students_slip(tmp_path):
    def verdicts(**edit):
        return [line.split()[-1] for line in run_copy(tmp_path, "--check", **edit).stdout.splitlines()]

    assert verdicts() == ["ok"] * 8
    assert verdicts(right="- 2 * alpha * beta", wrong="- alpha * beta") == ["ok"] * 6 + ["WRONG"] * 2


def test_it_stays_short():
    assert len(SOURCE.read_text(encoding="utf-8").splitlines()) <= 300
