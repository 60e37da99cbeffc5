from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from alexnet_cupy import load
from alexnet_cupy.batch import Augmentations, PixelBatch
from alexnet_cupy.checkpoint.weights_file import read_weights, write_weights
from alexnet_cupy.models.reading import ablate
from alexnet_cupy.models.shapes import stages_of
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.views.health import measure
from tests.cli.test_report import Page, _elsewhere_and_without_the_slides  # noqa: F401
from tests.commands import refusal, succeed, train_words
from tests.nets import TINY, devices_for, save_random_weights
from tests.zoo import LOCAL, NORMALISED, ODD

MODELS = {"relu": TINY, "local": LOCAL, "odd": ODD, "normalised": NORMALISED}
MODELS |= {name: ablate(TINY, activation=name) for name in ("tanh", "sigmoid")}


def pytorchs_figures(file, squares, labels, batch, lr):
    import torch

    from tests.pytorch_reference import ACTIVATIONS, Reference

    def central(count):
        views = Augmentations.central(count, file.model.input.size, file.model.input.crop)
        return PixelBatch(labels[:count], views, squares[:count])

    def size(values):
        return float(np.sqrt(np.mean(np.square(values))))

    reference = Reference(file.model, file.weights, file.mean)
    reference.logits(central(len(squares)))
    outputs = [output.detach() for output in reference.outputs]
    _, gradients = reference.train(central(batch), 0, lr)
    figures = {}
    for stage in stages_of(file.model, len(file.classes)):
        if stage.has_weights:
            y, inverse = outputs[stage.number], {"tanh": torch.atanh, "sigmoid": torch.logit}.get(stage.activation)
            z = (inverse(y) if inverse else y.clone()).requires_grad_()
            ACTIVATIONS[stage.activation](z).sum().backward()
            limit = {"tanh": 0.05, "sigmoid": 0.05 / 4}.get(stage.activation, 1e-30)
            stuck = (z.grad.mean((0, 2, 3)) < limit).double().mean().item()
            before, after = file.weights[stage.name]["weight"], reference.read()[stage.name]["weight"]
            gradient = size(gradients[stage.name]["weight"])
            figures[stage.name] = stuck, size(y.numpy()), gradient, size(after - before) / size(before)
    return figures


@pytest.mark.parametrize(
    ("name", "place"), [*((name, "cpu") for name in MODELS), ("relu", "two gpus"), ("normalised", "one gpu")]
)
def test_every_figure_is_pytorchs(name, place, tmp_path, request):
    recipe = MODELS[name].training.model_copy(update={"batch_size": 6, "weight_decay": 0.05})
    model, random = MODELS[name].model_copy(update={"training": recipe}), np.random.default_rng(0)
    file = save_random_weights(tmp_path / "w.h5", model)
    for arrays in list(file.weights.values())[:-1]:
        if "bias" in arrays:
            arrays["bias"][..., 1::3] -= 20  # these units are dead or saturated
    squares = random.integers(0, 256, (19, model.input.size, model.input.size, 3), np.uint8)
    labels = random.integers(0, len(file.classes), 19, np.int32)
    found = measure(file, squares, labels, devices_for(place, request)).layers
    expected = pytorchs_figures(file, squares, labels, 6, model.training.learning_rate)
    assert list(found) == list(expected)
    np.testing.assert_allclose(list(found.values()), list(expected.values()), rtol=1e-4)
    assert max(share for share, *_ in found.values()) > 0.25
    assert min(gradient for _, _, gradient, _ in found.values()) > 0


def table(*words):
    _, *rows, verdict = succeed("show", "health", "--cpu", *words).stdout.splitlines()
    return [row.split() for row in rows], verdict


def test_a_run_shows_its_kept_epochs_and_its_last(tiny_set):
    succeed(*train_words(tiny_set, "run", "--keep-epochs", "0,3", "--freeze", "conv1", "--steps", 17))
    rows, verdict = table()
    assert [row[1:3] for row in rows if row[0] == "fc6"] == [["0", "0.01"], ["3", "0.001"], ["3.4", "0.0001"]]
    assert (rows[0][5:], verdict[:29]) == (["-", "-"], f"{Path('run/last.h5')}: No layer is dead")
    assert Image.open("health.png").width == 1920
    assert table("--weights", "run/epochs/3.h5")[0] == rows[5:10]

    split = open_split(tiny_set, "train")
    fc6 = load("run/last.h5", "cpu").activations([split.image(row) for row in range(len(split))], "fc6")
    assert rows[-2][3:5] == [f"{np.mean(~fc6.any(axis=0)):.1%}", f"{np.sqrt(np.mean(fc6**2)):.1e}"]


def test_a_run_that_went_back_still_shows_the_epoch_that_ruined_it(tiny_set):
    succeed(*train_words(tiny_set, "run", "--keep-epochs", "all", "--steps", 5))
    Path("run/previous.h5").replace("run/last.h5")
    assert [row[1] for row in table()[0] if row[0] == "fc6"] == ["0", "1"]


def test_the_gradient_follows_the_classes_keys_not_their_order(tiny_set, tiny_run):

    file = read_weights(tiny_run / "last.h5")
    last = {name: array[::-1] for name, array in file.weights["fc8"].items()}
    write_weights(Path("turned.h5"), replace(file, classes=file.classes[::-1], weights=file.weights | {"fc8": last}))
    assert table("--weights", "turned.h5", "--data", tiny_set)[0] == table("--weights", tiny_run)[0]
    save_random_weights(Path("other.h5"), TINY)
    assert "different classes" in refusal("show", "health", "--cpu", "--weights", "other.h5", "--data", tiny_set)


def test_a_net_that_died_after_its_best_epoch_leads_the_report(tiny_set, tiny_run):

    succeed(*train_words(tiny_set, "dead"))
    with h5py.File("dead/last.h5", "r+") as file:
        file["weights/fc6/bias"][...] = -1e3
    rows, verdict = table("--weights", "dead")
    assert "Nearly all units of fc6 are dead" in verdict
    assert (rows[3][3:5], rows[0][5]) == (["100.0%", "0"], "0")
    assert "No layer is dead" in table("--weights", "dead/best.h5")[1]

    succeed("report", tiny_run, "dead", "--cpu")
    page = Page()
    order = [page.text.index(words) for words in ("Nearly all units of fc6", "Validation is solid", "No layer is dead")]
    assert order == sorted(order)
    assert page.table("layer")[1] == {name: cells for name, *cells in rows}
