"""Each arm differs from its partner in what its name says, and in nothing else."""

import tomllib
from dataclasses import replace
from math import prod, sqrt

import pytest

from alexnet_cupy.models.reading import ablate, read_model, validate_model
from alexnet_cupy.models.shapes import shape_layers, weighted_layers
from experiments import arms


def model_of(arm):
    return ablate(validate_model(tomllib.loads(arm.model_text()) | {"name": "net"}, arm.folder), arm.flags[1::2])


def settings(arm):
    model = model_of(arm)
    parts = {"training": model.training, "input": model.input} | {
        layer.name: layer for layer in model.layers if hasattr(layer, "name")
    }
    found = {f"{name}.{key}": value for name, part in parts.items() for key, value in part.model_dump().items()}
    return found | {"columns": model.columns}


@pytest.mark.parametrize(
    ("partner", "arm", "changes"),
    [
        (arms.BASELINE, arms.NO_DECAY, {"training.weight_decay": 0}),
        (arms.BASELINE, arms.ZERO_BIASES, {f"{name}.bias": 0 for name in ("conv2", "conv4", "conv5", "fc6", "fc7")}),
        (
            arms.BASELINE,
            arms.HALF,
            {"columns": 1, "conv1.filters": 16, "conv2.filters": 24, "conv3.filters": 32, "conv4.filters": 32},
        ),
        (arms.colour_net(64, "conv3"), arms.colour_net(64, "conv2"), {"conv2.reads": "all"}),
        (arms.colour_net(64, "conv3"), arms.colour_net(16, "fc4"), {"conv1.filters": 16, "conv3.reads": "own"}),
        (arms.CIFAR_11, arms.CIFAR_11_SHORT, {"training.epochs": 140, "training.milestones": (120, 130)}),
    ],
)
def test_edits(partner, arm, changes):
    assert settings(arm) == settings(partner) | changes


@pytest.mark.parametrize("arm", [arms.CIFAR_13, arms.CIFAR_11, arms.CIFAR_11_SHORT, arms.CIFAR_11_NO_LRN])
def test_a_cifar_arm_runs_to_the_end_of_its_schedule(arm):
    assert arm.epochs == model_of(arm).training.epochs


def test_only_conv4_is_removed():
    assert model_of(arms.NO_CONV4).layers == tuple(
        layer for layer in model_of(arms.BASELINE).layers if getattr(layer, "name", "") != "conv4"
    )


def test_pooling_without_overlap_keeps_every_shape():
    with_overlap, without = (shape_layers(model_of(arm), 10) for arm in (arms.BASELINE, arms.NO_OVERLAP))
    assert [layer.output for layer in with_overlap] == [layer.output for layer in without]
    assert {layer.spec.kernel for layer in without if layer.spec.type == "max_pool"} == {2}


def test_the_small_net_starts_with_the_gains_of_the_full_one():
    def gains(model):
        weights = [layer.arrays["weight"] for layer in weighted_layers(model, 10)]
        return [weight.deviation * sqrt(prod(weight.shape[1:])) for weight in weights]

    assert gains(model_of(arms.BASELINE)) == pytest.approx(gains(read_model("alexnet")), rel=0.02)


def test_an_edit_that_changes_nothing_is_refused():
    with pytest.raises(ValueError, match=r"'conv9', which is not in small\.toml"):
        replace(arms.BASELINE, edits={"conv9": ""}).model_text()
