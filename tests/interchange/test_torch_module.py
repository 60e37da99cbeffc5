"""`to_torch`, and the ONNX tensors that share its names. `tests/pytorch_reference.py` stays the outside reference."""

import sys
from copy import deepcopy
from io import BytesIO

import onnx
import onnxruntime
import pytest
import torch

from alexnet_cupy import AlexNetError, load
from alexnet_cupy.batch import Augmentations, PixelBatch
from alexnet_cupy.models.reading import PRESETS, read_model, validate_model
from tests.commands import succeed
from tests.inference.test_probe import squares
from tests.interchange.model_zoo import zoo_graph
from tests.nets import TINY, TINY_MODERN, assert_close, save_random_weights
from tests.pytorch_reference import Reference
from tests.zoo import ACROSS, LOCAL, NORMALISED, ODD, ZOO

# Names that PyTorch's modules or the ONNX graph have a use for, and layers that repeat.
AWKWARD = validate_model(
    {
        "name": "awkward",
        "input": {"size": 8, "crop": 6, "scale": 0.02},
        "layers": [
            {"type": "conv", "name": "mean", "filters": 4, "kernel": 3, "activation": "none", "weight_std": "he"},
            {"type": "batch_norm", "name": "a"},
            {"type": "batch_norm", "name": "b", "activation": "tanh"},
            {"type": "dropout", "probability": 0.2},
            {"type": "dropout", "probability": 0.4},
            {"type": "dense", "name": "train", "units": 8, "weight_std": "he"},
            {"type": "conv", "name": "images", "filters": 6, "kernel": 1, "weight_std": "he"},
            {"type": "dense", "name": "the-end", "activation": "none"},
        ],
    },
    "awkward",
)


def crops_of(images, spec):
    corner = (spec.input.size - spec.input.crop) // 2
    return torch.tensor(images[:, corner:, corner:][:, : spec.input.crop, : spec.input.crop]).permute(0, 3, 1, 2)


def outputs_of(parts, module, inputs):
    found = {}
    for name, part in parts:
        part.register_forward_hook(lambda _, __, output, name=name: found.update({name: output.detach().numpy()}))
    module(inputs)
    return found


def assert_same_outputs(model, spec):
    module, images = model.to_torch(), squares(spec, 2)
    found = outputs_of(module.named_children(), module, crops_of(images, spec))
    assert list(found) == model.output_names
    for name, expected in model.activations(images, model.output_names).items():
        assert (found[name].shape, expected.any()) == (expected.shape, True)
        assert_close(found[name], expected, 1e-5)


def random_model(spec, folder):
    save_random_weights(folder / "w.h5", spec)
    model = load(folder / "w.h5", "cpu")
    (folder / "w.h5").unlink()  # up to a quarter of a gigabyte
    return model


@pytest.mark.parametrize("spec", [*map(read_model, PRESETS), *ZOO.values(), AWKWARD], ids=lambda spec: spec.name)
def test_its_children_give_the_activations(spec, tmp_path):
    assert_same_outputs(random_model(spec, tmp_path), spec)


def test_so_do_those_of_an_imported_net_and_its_untrained_twin(tmp_path):
    onnx.save(zoo_graph("bvlc_alexnet", hidden=64), tmp_path / "zoo.onnx")
    succeed("import", tmp_path / "zoo.onnx", "--preprocessing", "caffe", "--out", tmp_path / "zoo.h5")
    model = load(tmp_path / "zoo.h5", "cpu")
    for net in (model, model.untrained()):
        assert_same_outputs(net, read_model("alexnet"))


@pytest.mark.parametrize("spec", [TINY, LOCAL, ODD, NORMALISED], ids=lambda spec: spec.name)
def test_its_gradients_are_the_references_and_it_learns(spec, tmp_path):
    file, images, labels = save_random_weights(tmp_path / "w.h5", spec), squares(spec, 6), torch.arange(6)
    model, reference = load(tmp_path / "w.h5", "cpu"), Reference(spec, file.weights, file.mean)
    module, inputs, before = model.to_torch(), crops_of(images, spec), model.predict(images)

    def loss():
        return torch.nn.functional.cross_entropy(module(inputs), labels)

    batch = PixelBatch(None, Augmentations.central(6, spec.input.size, spec.input.crop), images)
    torch.nn.functional.cross_entropy(reference.logits(batch), labels).backward()
    (first := loss()).backward()
    expected = [array.grad for arrays in reference.weights.values() for array in arrays.values()]
    for parameter, gradient in zip(module.parameters(), expected, strict=True):
        assert_close(parameter.grad.numpy(), gradient.numpy(), 1e-4)

    torch.manual_seed(0)
    optimiser = torch.optim.Adam(module.train().parameters(), 0.003)
    for _ in range(60):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
    module.eval()
    assert loss() < 0.7 * first
    assert_close(model.predict(images), before, 0)


def test_dropout_in_training_is_the_papers(tmp_path):
    module = random_model(TINY, tmp_path).to_torch().train()
    assert module.fc8[:2](torch.ones(1000)).unique().tolist() == pytest.approx([0, 1])


def test_it_is_an_ordinary_module_and_draws_no_random_numbers(tmp_path):
    model, state = random_model(ACROSS, tmp_path), torch.get_rng_state()
    module, inputs = model.to_torch(), crops_of(squares(ACROSS, 2), ACROSS).float()
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(module[:2](inputs).detach().numpy(), model.activations(squares(ACROSS, 2), "norm1"), 1e-5)
    torch.save(module, saved := BytesIO())
    unpickled = torch.load(BytesIO(saved.getvalue()), weights_only=False)
    for copy in (deepcopy(module), unpickled, torch.fx.symbolic_trace(module)):
        assert torch.equal(copy(inputs), module(inputs))


@pytest.mark.parametrize(
    ("spec", "inner"),
    [
        (TINY, ["conv1.conv", "conv3.conv", "fc6.dense"]),
        (TINY_MODERN, ["conv1.conv", "conv1.batch_norm", "conv2.batch_norm"]),
        (AWKWARD, ["mean.conv", "mean.batch_norm", "mean.batch_normb"]),
    ],
    ids=["tiny", "modern", "awkward"],
)
def test_the_onnx_graph_has_the_same_names_and_values_before_the_relu(spec, inner, tmp_path):
    save_random_weights(tmp_path / "w.h5", spec)
    succeed("export", "--weights", tmp_path / "w.h5", "--out", tmp_path / "w.onnx")
    onnx.checker.check_model(proto := onnx.load(tmp_path / "w.onnx"), full_check=True)
    model, inputs = load(tmp_path / "w.h5", "cpu"), crops_of(squares(spec, 2), spec).float()
    names, module = inner + [name for name in model.output_names if name not in ("mean", "images")], model.to_torch()
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    found = onnxruntime.InferenceSession(proto.SerializeToString()).run(names, {"images": inputs.numpy()})
    expected = outputs_of(module.named_modules(), module, inputs)
    for name, values in zip(names, found, strict=True):
        assert_close(values, expected[name], 1e-5)
    assert all(expected[name].min() < 0 for name in inner)


def test_pytorch_is_optional(tiny_run, monkeypatch):
    monkeypatch.delitem(sys.modules, "alexnet_cupy.interchange.torch_module", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(AlexNetError, match="pip install torch"):
        load(tiny_run, "cpu").to_torch()
