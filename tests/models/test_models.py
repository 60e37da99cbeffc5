import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.reading import PRESETS, ablate, read_model, validate_model
from alexnet_cupy.models.shapes import shape_layers, weighted_layers
from alexnet_cupy.models.weights import initial_weights, mean_to_subtract
from tests.nets import CLASSES, TINY, TINY_FILE, assert_close, build, random_batch, random_mean, train
from tests.pytorch_reference import Reference


@pytest.mark.parametrize("preset", ["alexnet", "alexnet-paper"])
def test_the_papers_geometry(preset):
    layers = weighted_layers(read_model(preset), 1000)
    assert [layer.name for layer in layers] == ["conv1", "conv2", "conv3", "conv4", "conv5", "fc6", "fc7", "fc8"]
    assert [layer.output.units for layer in layers] == [290_400, 186_624, 64_896, 64_896, 43_264, 4096, 4096, 1000]
    assert [layer.groups for layer in layers] == [1, 2, 1, 2, 2, 1, 1, 1]
    assert sum(layer.parameters for layer in layers) == 60_965_224
    assert sum(layer.multiply_adds for layer in layers) == 724_406_816


@pytest.mark.parametrize(
    ("preset", "middle_std", "alpha", "recipe"),
    [
        ("alexnet", 0.03, 2e-5, (2, "steps", "sqrt-eigenvalues")),
        ("alexnet-paper", 0.01, 1e-4, (1, "plateau", "eigenvalues")),
    ],
)
def test_the_presets_constants(preset, middle_std, alpha, recipe):
    model = read_model(preset)
    weights, training = initial_weights(model, 1000, 0).values(), model.training
    assert [w["weight"].std() for w in weights] == pytest.approx([0.01] * 2 + [middle_std] * 3 + [0.01] * 3, rel=0.02)
    assert [set(w["bias"]) for w in weights] == [{0}, {1}, {0}, {1}, {1}, {1}, {1}, {0}]
    assert [(n.k, n.n, n.alpha, n.beta) for n in model.layers if n.type == "lrn"] == [(2, 5, alpha, 0.75)] * 2
    assert (training.bias_rate_factor, training.schedule, training.lighting) == recipe
    assert (training.batch_size, training.epochs, training.learning_rate) == (128, 90, 0.01)


@pytest.mark.parametrize(
    ("preset", "classes", "parameters"),
    [
        ("alexnet-half", 1000, 59_798_312),
        ("alexnet-conv6", 1000, 61_555_304),
        ("cifar-13", 10, 1_116_490),
        ("cifar-11", 10, 2_112_970),
    ],
)
def test_the_papers_other_nets(preset, classes, parameters):
    assert sum(layer.parameters for layer in weighted_layers(read_model(preset), classes)) == parameters


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.startswith("cifar")])
def test_the_cifar_nets_match_pytorch(preset):
    model = read_model(preset)
    network, batch = build(model, [CpuDevice("fp64")], 2), random_batch(model, CLASSES, 2)
    reference = Reference(model, initial_weights(model, CLASSES, 0), random_mean(model))
    train(network, batch, 0)
    assert_close(network.read("gradient"), reference.train(batch, 0, 0)[1], 1e-9)


@pytest.mark.parametrize("name", ["conv2", "conv3", "conv4", "conv5"])
def test_a_middle_convolution_goes_by_deleting_its_line(name, tmp_path):
    lines = [line for line in PRESETS["mini"].read_text().splitlines() if f'"{name}"' not in line]
    (path := tmp_path / "shallow.toml").write_text("\n".join(lines))
    model = read_model(str(path))
    network = build(model, [CpuDevice(), CpuDevice()])
    assert np.isfinite(train(network, random_batch(model, CLASSES, 4), 0).loss)
    assert len(network.read()) == 7


@pytest.mark.parametrize("preset", ["alexnet", "alexnet-paper", "alexnet-half", "mini"])
def test_ablations_keep_the_shapes(preset):
    model = read_model(preset)
    bare = ablate(model, ["lrn", "overlap", "dropout", "lighting", "crops"], "tanh")
    assert [layer.output for layer in weighted_layers(bare, 10)] == [
        layer.output for layer in weighted_layers(model, 10)
    ]
    assert {layer.type for layer in bare.layers} == {"conv", "max_pool", "dense"}
    assert {layer.kernel for layer in bare.layers if layer.type == "max_pool"} == {2}
    assert [layer.spec.activation for layer in weighted_layers(bare, 10)] == ["tanh"] * 7 + ["none"]
    assert (bare.training.lighting, bare.training.crops) == ("none", False)


def test_kinds_of_mean():
    image = random_mean(TINY)
    assert mean_to_subtract(TINY.input, image) is image
    for kind, colour in (("channels", image.mean(axis=(0, 1))), ((1, 2, 3), (1, 2, 3))):
        assert np.allclose(
            mean_to_subtract(TINY.input.model_copy(update={"mean": kind}), image), np.ones_like(image) * colour
        )


def test_a_file_saved_on_windows_is_the_same_model(tmp_path):
    (path := tmp_path / "tiny.toml").write_text(TINY_FILE.read_text(), "utf-8-sig", newline="\r\n")
    assert read_model(str(path)) == TINY


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("filters = 16, kernel = 5", "filtres = 16, kernel = 5", "layers.1.conv.filtres: unknown key"),
        ("filters = 32", "filters = 33", "33 outputs of conv2 do not split"),
        ("filters = 32", 'filters = "32"', "filters: Input should be a valid integer"),
        ("filters = 32", "filters = true", "filters: Input should be a valid integer"),
        ('"conv3"', '"conv2"', "two layers are named conv2"),
        ('"lrn"', '"batch_norm"', "batch_norm"),
        ("alpha = 0.1", "alpha = nan", "alpha"),
        ("alpha = 0.1", "n = 4", "n must be odd"),
        ("crop = 24", "crop = 30", "does not fit"),
        ("crop = 24", "crop = 8", "3-pixel kernel, but its input is only 1x1"),
        ("padding = [0, 1, 0, 1]", "padding = 5", "smaller than the kernel"),
        ("padding = [0, 1, 0, 1]", "padding = [0, 1]", "padding"),
        (', activation = "none"', "", "the last layer must be dense"),
        ("units = 64, ", "", "fc6 needs units"),
        (
            "filters = 16, kernel = 3, padding = 1",
            "filters = 1000000, kernel = 64, padding = 63",
            "the limit is 2,000,000,000",
        ),
        ("columns = 2", "columns = 3", "columns"),
        ("crop = 24", "crop = 24\nmean = [0, -1e308, 0]", "mean is too large for fp32"),
        ("weight_std = 0.1", "weight_std = 1e39", "weight_std is too large for fp32"),
        ("[input]", "[input", "is not TOML"),
        ("[input]", "#" * 200_000, "at most 100,000 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused_with_the_cause(old, new, cause, tmp_path):
    (path := tmp_path / "bad.toml").write_text(TINY_FILE.read_text().replace(old, new))
    with pytest.raises(AlexNetError, match=cause) as refusal:
        read_model(str(path))
    assert "\n" not in str(refusal.value)


@st.composite
def windows(draw):
    kernel = draw(st.integers(1, 4))
    padding = draw(st.lists(st.integers(0, kernel - 1), min_size=4, max_size=4))
    return {
        "kernel": kernel,
        "stride": draw(st.integers(1, 3)),
        "padding": padding,
        "rounding": draw(st.sampled_from(["floor", "ceil"])),
    }


@settings(max_examples=60)
@given(windows(), windows(), windows(), st.data())
def test_any_geometry_matches_pytorch(first, second, pool, data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    shared = {"weight_std": "he", "activation": "tanh"}
    layers = [
        {"type": "conv", "name": "a", "filters": choose(2, 6, 16), **first, **shared},
        {
            "type": choose("conv", "local"),
            "name": "b",
            "filters": choose(4, 10),
            "reads": choose("own", "all"),
            **second,
            **shared,
        },
        {"type": "lrn", "n": choose(3, 5, 15), "alpha": 1},
        {"type": choose("max_pool", "average_pool"), **pool},
        {"type": "dense", "name": "c", "activation": "none"},
    ]
    table = {
        "name": "random",
        "columns": 2,
        "input": {"size": 16, "crop": choose(9, 12, 16), "scale": 0.01},
        "layers": layers,
    }
    try:
        model = validate_model(table, "a test")
    except AlexNetError:
        assume(False)
    batch, reference = (
        random_batch(model, CLASSES, 2),
        Reference(model, initial_weights(model, CLASSES, 0), random_mean(model)),
    )
    network = build(model, [CpuDevice("fp64") for _ in range(choose(1, 2))], 2, row_wise=choose(True, False))
    train(network, batch, 0)
    assert_close(network.read("gradient"), reference.train(batch, 0, 0)[1], 1e-5)


@given(st.integers(4, 40), st.integers(1, 4), st.integers(1, 5), st.integers(0, 2), st.booleans())
def test_pooled_sizes_are_pytorchs(side, kernel, stride, padding, ceil):
    assume(padding <= kernel // 2)
    pool = {
        "type": "max_pool",
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
        "rounding": "ceil" if ceil else "floor",
    }
    layers = [
        {"type": "conv", "name": "a", "filters": 1, "kernel": 1},
        pool,
        {"type": "dense", "name": "b", "activation": "none"},
    ]
    model = validate_model({"name": "pool", "input": {"size": side, "crop": side}, "layers": layers}, "a test")
    expected = torch.nn.functional.max_pool2d(torch.zeros(1, side, side), kernel, stride, padding, ceil_mode=ceil)
    assert shape_layers(model, 2)[1].output[:2] == expected.shape[1:]
