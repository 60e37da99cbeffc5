import numpy as np
import pytest

from alexnet_cupy import AlexNetError, load
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights
from alexnet_cupy.inference.surgery import cut_after
from alexnet_cupy.models.reading import ablate, read_model, with_fit
from alexnet_cupy.models.shapes import declared_arrays, shape_layers
from tests.commands import succeed, train_words
from tests.inference.test_probe import squares
from tests.nets import TINY, TINY_MODERN, assert_close, save_random_weights
from tests.zoo import ZOO

MODELS = ZOO | {"modern": TINY_MODERN, "sigmoid": ablate(TINY, activation="sigmoid")}


@pytest.mark.parametrize(("name", "place"), [*((name, "cpu") for name in MODELS), ("sigmoid", "gpu")])
def test_a_lesion_silences_its_units_and_no_others(name, place, tmp_path, request):
    save_random_weights(tmp_path / "w.h5", MODELS[name])
    model = load(tmp_path / "w.h5", "cpu" if place == "cpu" else request.getfixturevalue("gpus")[0])
    images = squares(MODELS[name], 3)
    before = model.activations(images, model.layer_names)
    for layer, intact in before.items():
        units = np.argsort(np.abs(intact).swapaxes(0, 1).reshape(intact.shape[1], -1).sum(1))[-2:]
        found, expected = model.without_units({layer: units}).activations(images, layer), intact.copy()
        expected[:, units] = 0
        assert intact[:, units].any()
        assert not found[:, units].any()
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert_close(model.activations(images, layer), intact, 0)


def test_a_saved_lesion_keeps_the_photos_but_not_the_runs_record_and_replaces_no_run(tiny_run, tmp_path):
    model, images, path = load(tiny_run / "best.h5", "cpu"), squares(TINY, 3), tmp_path / "lesioned.h5"
    lesioned = model.without_units({"conv1": range(4), "fc6": 3})
    model.save(path)
    lesioned.save(str(path))
    assert_close(load(path, "cpu").predict(images), lesioned.predict(images), 0)
    assert np.abs(model.predict(images) - lesioned.predict(images)).max() > 1e-3
    saved, original = read_weights(path), read_weights(tiny_run / "best.h5")
    assert saved.title == "tiny with a lesion"
    assert (saved.state, saved.classes, saved.digests.tolist()) == (None, original.classes, original.digests.tolist())

    (tmp_path / "best.h5").write_bytes(contents := (tiny_run / "best.h5").read_bytes())
    (tmp_path / "mine.h5").write_text("mine")
    for call, cause in [
        (lambda: lesioned.save(tmp_path / "best.h5"), "the result of `train`"),
        (lambda: lesioned.save(tmp_path / "mine.h5"), "is no weights file"),
        (lambda: lesioned.save(tmp_path / "net.onnx"), "export"),
        (lambda: lesioned.save(tmp_path / "gone/net.h5"), "Cannot write"),
        (lambda: model.without_units({"conv1": [16]}), "no unit 16. Give integers from 0 to 15"),
        (lambda: model.without_units({"conv1": [-1]}), "no unit -1"),
        (lambda: model.without_units({"conv1": np.ones(16, bool)}), "no unit True"),
        (lambda: model.without_units({"pool3": [1]}), "those of conv3"),
        (lambda: model.without_units({"conv9": [1]}), "no layer called conv9"),
        (lambda: model.without_units("conv1"), "Give a dict"),
    ]:
        with pytest.raises(AlexNetError, match=cause):
            call()
    assert ((tmp_path / "best.h5").read_bytes(), (tmp_path / "mine.h5").read_text()) == (contents, "mine")


def test_each_layer_of_alexnet_is_pooled_to_about_the_size_of_pool5():
    model = read_model("alexnet")
    file = WeightsFile(model, ["a"], ["a"], None, dict.fromkeys(declared_arrays(model, 1)))
    sizes = {"conv1": "10x10x96", "pool1": "9x9x96", "conv2": "6x6x256", "conv3": "5x5x384", "pool5": "6x6x256"}
    assert {name: str(shape_layers(cut_after(file, name).model, 1)[-1].input) for name in sizes} == sizes
    assert cut_after(file, "fc7").model.layers == model.layers


def test_the_untrained_twin_is_the_start_of_a_run_with_that_seed(tiny_set, tiny_run, tmp_path):
    succeed(*train_words(tiny_set, tmp_path, "--seed", 7, "--steps", 0))
    model, images = load(tiny_run, "cpu"), squares(TINY, 3)
    trained, twin = model.predict(images), model.without_units({"fc6": [1]}).untrained(np.int64(7))
    assert_close(twin.predict(images), load(tmp_path, "cpu").predict(images), 0)
    assert np.abs(model.untrained().predict(images) - twin.predict(images)).max() > 1e-3
    assert_close(model.predict(images), trained, 0)
    twin.save(tmp_path / "twin.h5")
    saved = read_weights(tmp_path / "twin.h5")
    assert (saved.title, saved.knows_its_photos, saved.classes) == ("untrained tiny", False, model.classes)
    for seed in (-1, 1.5, True, None, 2**32):
        with pytest.raises(AlexNetError, match="The seed is"):
            model.untrained(seed)


def test_the_twin_forgets_batch_statistics_and_keeps_the_preprocessing(tmp_path):
    file = save_random_weights(tmp_path / "w.h5", with_fit(TINY_MODERN, "whole"))
    load(tmp_path / "w.h5", "cpu", sample_range=(0, 4095)).untrained().save(tmp_path / "twin.h5")
    twin = read_weights(tmp_path / "twin.h5")
    assert (twin.preprocessing.fit, twin.sample_ranges["integer"]) == ("whole", (0, 4095))
    assert_close(twin.mean, file.mean, 0)
    assert [set(twin.weights["norm1"][name]) for name in ("mean", "variance")] == [{0}, {1}]
