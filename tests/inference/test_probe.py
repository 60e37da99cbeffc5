import numpy as np
import pytest
import torch

from alexnet_cupy import AlexNetError, load
from alexnet_cupy.batch import Augmentations, PixelBatch
from alexnet_cupy.inference.probe import Probe
from alexnet_cupy.models.reading import read_model, validate_model
from alexnet_cupy.models.shapes import stages_of
from tests.nets import TINY, TINY_MODERN, assert_close, devices_for, save_random_weights
from tests.pytorch_reference import Reference
from tests.zoo import SMOOTH, ZOO


def squares(model, count):
    return np.random.default_rng(1).integers(0, 256, (count, model.input.size, model.input.size, 3), np.uint8)


def traced(file, images, label=None):
    """PyTorch's way forward, and back from each image's top logit."""
    reference, spec = Reference(file.model, file.weights, file.mean), file.model.input
    logits = reference.logits(PixelBatch(None, Augmentations.central(len(images), spec.size, spec.crop), images))
    for maps in reference.outputs:
        maps.retain_grad()
    (logits.amax(1) if label is None else logits[:, label]).sum().backward(inputs=[reference.crops, *reference.outputs])
    return reference


def saliency_of(reference):
    return reference.crops.grad.numpy() * reference.model.input.scale


@pytest.fixture(scope="module")
def alexnet(tmp_path_factory):
    path = tmp_path_factory.mktemp("alexnet") / "w.h5"
    file = save_random_weights(path, read_model("alexnet"), classes=1000)
    yield path, squares(file.model, 2), traced(file, squares(file.model, 2))
    path.unlink()


@pytest.mark.parametrize("place", ["cpu", "gpu"])
def test_the_full_alexnet_matches_pytorch(place, alexnet, request, monkeypatch):
    """The gradient's tolerance is as in test_parity.py, since fp32's rounding may flip a ReLU or a pooling winner."""
    for name in ("CPU_BATCH_SIZE", "GPU_BATCH_SIZE"):
        monkeypatch.setattr(f"alexnet_cupy.inference.classifier.{name}", 2)
    path, images, reference = alexnet
    model = load(path, "cpu" if place == "cpu" else request.getfixturevalue("gpus")[0])
    names = "conv1 norm1 pool1 conv2 norm2 pool2 conv3 conv4 conv5 pool5 fc6 - fc7 - fc8".split()  # noqa: SIM905
    expected = {
        n: own.detach().squeeze(2, 3).numpy() for n, own in zip(names, reference.outputs, strict=True) if n != "-"
    }
    assert model.output_names == list(expected)
    assert model.layer_names == [name for name in expected if name.startswith(("conv", "fc"))]
    exact = images[:, 16:240, 16:240]
    found = model.activations(exact, model.output_names, fit="whole")
    assert [(own.shape, own.dtype) for own in found.values()] == [(own.shape, np.float32) for own in expected.values()]
    for name in expected:
        assert_close(found[name], expected[name], 1e-5)
    assert_close(model.activations(images, "pool5"), found["pool5"], 0)
    saliency = model.saliency(exact, fit="whole")
    assert (saliency.shape, saliency.dtype) == ((2, 224, 224, 3), np.float32)
    assert_close(saliency, saliency_of(reference), 5e-3)


@pytest.mark.parametrize(
    ("name", "place"),
    [*((name, "cpu") for name in ZOO), *((name, "two cpus") for name in ZOO), ("tiny", "two gpus")],
)
def test_every_kind_of_layer(name, place, tmp_path, request):
    file, images = save_random_weights(tmp_path / "w.h5", ZOO[name]), squares(ZOO[name], 5)
    probe, reference = Probe(file, devices_for(place, request), batch_size=3), traced(file, images)
    for stage, maps in zip(probe.stages, probe.maps(images, probe.stages), strict=True):
        assert_close(maps, reference.outputs[stage.number].detach().numpy(), 1e-5)
    assert_close(probe.saliency(images), saliency_of(reference), 1e-4)


@pytest.mark.parametrize("place", ["cpu", "gpu"])
def test_saliency_for_a_chosen_class(place, tmp_path, request):
    file, images = save_random_weights(tmp_path / "w.h5", TINY), squares(TINY, 35)  # more than a batch
    model = load(tmp_path / "w.h5", "cpu" if place == "cpu" else request.getfixturevalue("gpus")[0])
    second, fifth = (saliency_of(traced(file, images, label)) for label in (2, 5))
    assert_close(model.saliency(images[:2], target=np.int64(2)), second[:2], 1e-4)
    assert_close(model.saliency(images[0], target="class5"), fifth[:1], 1e-4)
    is_fifth = np.arange(35) % 3 == 0
    found = model.saliency(iter(images), target=["class5" if own else 2 for own in is_fifth])
    assert_close(found, np.where(is_fifth[:, None, None, None], fifth, second), 1e-4)
    for target, cause in [
        (7, "0 to 6"),
        (-1, "0 to 6"),
        (1.0, "0 to 6"),
        ("cat", "no class 'cat'"),
        ([1], "1 targets"),
    ]:
        with pytest.raises(AlexNetError, match=cause):
            model.saliency(images[:2], target=target)


def test_every_output_has_a_name_of_its_own():
    conv, pool = {"type": "conv", "filters": 4, "kernel": 1}, {"type": "max_pool", "kernel": 2}
    layers = [conv | {"name": "a"}, {"type": "batch_norm"}, {"type": "lrn"}, pool, pool, conv | {"name": "pool1"}]
    layers += [{"type": "dense", "name": "b", "units": 4}, {"type": "lrn"}, TINY.layers[-1].model_dump()]
    stages = stages_of(validate_model({"name": "n", "input": {"size": 4, "crop": 4}, "layers": layers}, ""), 3)
    assert [stage.name for stage in stages] == [
        "a",
        "norm1",
        "norm1b",
        "pool1b",
        "pool1bb",
        "pool1",
        "b",
        "norm3",
        "fc8",
    ]
    assert [stage.axes for stage in stages[-4:]] == [(4, 2, 2), (4,), (4,), (3,)]


def test_a_nonlinearity_after_batch_normalisation_counts_as_the_layers_own(tmp_path):
    file, images = save_random_weights(tmp_path / "w.h5", TINY_MODERN), squares(TINY_MODERN, 2)
    assert [layer.type for layer in TINY_MODERN.layers[:2]] == ["conv", "batch_norm"]
    found = load(tmp_path / "w.h5", "cpu").activations(images, "conv1")
    assert_close(found, traced(file, images).outputs[1].detach().numpy(), 1e-5)
    assert found.min() == 0


@pytest.mark.parametrize("label", [None, 4])
@pytest.mark.parametrize("place", ["cpu", "two gpus"])
def test_grad_cam_matches_pytorch(place, label, tmp_path, request):
    file, images = save_random_weights(tmp_path / "w.h5", TINY), squares(TINY, 4)
    probe, reference = Probe(file, devices_for(place, request), batch_size=3), traced(file, images, label)
    stage, maps = probe.stage_called("conv3"), reference.outputs[4]
    cams = (maps.grad.mean((2, 3), keepdim=True) * maps).sum(1).relu().detach().numpy()
    assert cams.any()
    middles = slice(4, 4 + 4 * 5, 4)  # of conv3's fields: 25 pixels, 4 apart, from -8
    shares = reference.outputs[-1].flatten(1).softmax(1).detach().numpy()
    for (found, probability, heat), cam, softmax in zip(
        probe.grad_cam(images, stage, label), cams, shares, strict=True
    ):
        np.testing.assert_allclose(heat[middles, middles], cam / (cam.max() or 1), atol=1e-4)
        assert (found, probability) == (label or softmax.argmax(), pytest.approx(softmax[found], rel=1e-4))


def test_a_receptive_field_is_the_pixels_that_a_unit_depends_on(tmp_path):
    lopsided = SMOOTH.layers[0].model_copy(update={"padding": (2, 0, 1, 0)})
    model = SMOOTH.model_copy(update={"layers": (lopsided, *SMOOTH.layers[1:])})
    file = save_random_weights(tmp_path / "w.h5", model)
    reference = Reference(model, file.weights, file.mean)
    reference.logits(PixelBatch(None, Augmentations.central(1, 28, 24), squares(model, 1)))
    for stage in stages_of(model, 7):
        for y, x in {(0, stage.shape.width - 1), (stage.shape.height // 2, 0)}:
            unit = reference.outputs[stage.number][0, 0, y, x]
            rows, columns = torch.autograd.grad(unit, reference.crops, retain_graph=True)[0][0].any(2).nonzero().T
            for touched, start in zip((rows, columns), stage.field.corner(y, x), strict=True):
                assert touched.min() == max(start, 0)
                # Rounding down may leave a map's last pixels unread.
                end = start + stage.field.size - 1
                assert touched.max() == end if end < 19 else 19 <= touched.max() <= end


def test_alexnets_fields_are_the_known_ones():
    sizes = [stage.field.size for stage in stages_of(read_model("alexnet"), 10) if stage.has_weights]
    assert sizes[:5] == [11, 51, 99, 131, 163]
