import shutil

import numpy as np
import pytest

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.checkpoint.weights_file import WeightsFile, read_weights, write_weights
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.models.weights import initial_weights
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from alexnet_cupy.training.fine_tuning import take_layers
from tests.commands import assert_same_run, finish, metrics, refusal, start, succeed, train_words
from tests.nets import (
    CLASSES,
    TINY,
    TINY_FILE,
    assert_close,
    build,
    devices_for,
    mapped,
    random_batch,
    random_mean,
    save_random_weights,
    train,
)
from tests.pipelines.photos import photo, write_tree
from tests.pytorch_reference import Reference

LAYERS = ["conv1", "conv2", "conv3", "fc6", "fc8"]


def tune(data, run, init, *more):
    return ["train", "--cpu", "--data", data, "--run", run, "--init", init, *more]


def test_the_same_classes_keep_every_layer(tiny_set, tiny_run, tmp_path):
    log = succeed(*tune(tiny_set, tmp_path, tiny_run / "last.h5", "--steps", 0)).stderr
    assert "Took conv1, conv2, conv3, fc6, fc8" in log
    tuned = read_weights(tmp_path / "last.h5", with_momentum=True)
    assert_close(tuned.weights, read_weights(tiny_run / "last.h5").weights, 0)
    assert (tuned.step, tuned.settings.lr, tuned.momentum["fc8"]["weight"].any()) == (0, 0.001, False)


@pytest.mark.parametrize("classes", [3, 8])
def test_other_classes_get_a_fresh_last_layer(classes, tiny_set, tmp_path):
    pretrained = save_random_weights(tmp_path / "w.h5", TINY, classes, seed=9)
    assert "fc8 starts fresh" in succeed(*tune(tiny_set, tmp_path / "run", tmp_path / "w.h5", "--steps", 0)).stderr
    tuned = read_weights(tmp_path / "run/last.h5")
    assert_close(tuned.weights, pretrained.weights | {"fc8": initial_weights(TINY, 8, 0)["fc8"]}, 0)
    assert_close(tuned.mean, pretrained.mean, 0)
    assert tuned.classes == open_split(tiny_set, "val").classes


def test_another_model_takes_what_fits_and_the_preprocessing(tiny_run, tmp_path):
    text = TINY_FILE.read_text(encoding="utf-8").replace("size = 28", "size = 40").replace("crop = 24", "crop = 36")
    (model := tmp_path / "larger.toml").write_text(text.replace("scale = 0.015625", "scale = 1"), encoding="utf-8")
    words = tune(synthetic_set(tmp_path, 40, 1, 1), tmp_path / "run", tiny_run / "last.h5", "--model", model)
    log = succeed(*words, "--freeze", "fc6", "--steps", 1).stderr
    assert "Took conv1, conv2, conv3, fc8" in log
    assert "Warning: fc6 starts fresh" in log
    tuned, pretrained = read_weights(tmp_path / "run/last.h5"), read_weights(tiny_run / "last.h5")
    assert tuned.model.input.scale == 0.015625
    assert_close(tuned.mean, np.broadcast_to(pretrained.mean.mean(axis=(0, 1)), (40, 40, 3)), 1e-5)
    assert "Continuing from step 1" in succeed(*words, "--freeze", "fc6", "--steps", 2).stderr


@pytest.mark.parametrize("place", ["cpu", "one gpu", "two gpus"])
@pytest.mark.parametrize("frozen", [1, 3, 4])
def test_the_layers_after_frozen_ones_learn_as_in_pytorch(frozen, place, request):
    start, batch = initial_weights(TINY, CLASSES, 0), random_batch(TINY, CLASSES, 4)
    network = build(TINY, devices_for(place, request), frozen=LAYERS[:frozen])
    train(network, batch, 0)
    expected, found = Reference(TINY, start, random_mean(TINY)).train(batch, 0, 0)[1], network.read("gradient")
    for name in LAYERS[frozen:]:
        assert_close({name: found[name]}, {name: expected[name]}, 1e-5)
    moved = [name for name, same in mapped(np.array_equal, network.read(), start).items() if not all(same.values())]
    assert moved == LAYERS[frozen:]


def test_frozen_layers_do_no_backward_work(machine):
    network = build(TINY, choose_devices([0]), frozen=LAYERS[:3])
    machine.reset_counts()
    train(network, random_batch(TINY, CLASSES, 4), 0)
    assert (machine.launches["fused_activation_backward"], machine.launches["update"]) == (2, 2)
    assert not any("col2im" in name for name in +machine.launches)


def test_it_resumes_without_the_file_that_it_began_with(tiny_set, tiny_run, tmp_path):
    init = shutil.copy(tiny_run / "best.h5", tmp_path)
    whole, cut = (tune(tiny_set, tmp_path / name, init, "--freeze", "conv2", "--epochs", 2) for name in "ab")
    succeed(*whole)
    succeed(*cut, "--steps", 3)
    (tmp_path / "best.h5").unlink()
    assert "--freeze was conv2 and is now conv3" in refusal(*cut, "--freeze", "conv3")
    succeed(*cut)
    assert_same_run(tmp_path / "b", tmp_path / "a")


def test_bad_input(tiny_set, tiny_run, tmp_path):
    assert "leaves nothing to train" in refusal(*train_words(tiny_set, tmp_path, "--freeze", "fc8"))
    assert "Choose from: conv1, conv2, conv3, fc6" in refusal(*train_words(tiny_set, tmp_path, "--freeze", "fc7"))
    save_random_weights(tmp_path / "mini.h5", read_model("mini"))
    assert "No layer of" in refusal(*train_words(tiny_set, tmp_path, "--init", tmp_path / "mini.h5"))
    assert "--init was not given" in refusal(*tune(tiny_set, tiny_run, tiny_run / "best.h5"))


def test_conv6_trains_with_21843_classes_and_fine_tunes_to_1000(tmp_path):
    model, devices = read_model("alexnet-conv6"), choose_devices(cpu=True)

    def step(weights, classes):
        network = build(model, devices, 2, classes, weights)
        loss = train(network, random_batch(model, classes, 2), 0, 0.001).mean_loss
        assert loss == pytest.approx(np.log(classes), abs=2)
        return network.read()

    def file(weights, classes):
        keys = list(map(str, range(classes)))
        return WeightsFile(model, keys, keys, random_mean(model), weights)

    pretrained = step(initial_weights(model, 21_843, 0), 21_843)
    start = take_layers(file(initial_weights(model, 1000, 1), 1000), file(pretrained, 21_843), tmp_path, [])[0].weights
    assert [name for name in start if start[name] is not pretrained[name]] == ["fc8"]
    assert step(start, 1000)["fc8"]["bias"].any()


def test_freezing_random_layers_gets_a_warning(tiny_set, tmp_path):
    log = succeed(*train_words(tiny_set, tmp_path, "--freeze", "conv2", "--steps", 0)).stderr
    assert "Warning: Without --init, the frozen layers (conv1, conv2)" in log


def test_the_rate_suits_the_size_of_the_features(tiny_set, tiny_run, tmp_path):
    """The same function, with its last hidden layer 300 times as large."""
    file = read_weights(tiny_run / "last.h5")
    file.weights["fc6"] = {name: 300 * array for name, array in file.weights["fc6"].items()}
    file.weights["fc8"]["weight"] /= 300
    write_weights(tmp_path / "loud.h5", file)
    succeed(*tune(tiny_set, tmp_path / "usual", tiny_run / "last.h5", "--steps", 0))
    succeed(*tune(tiny_set, tmp_path / "given", tmp_path / "loud.h5", "--steps", 0, "--lr", 0.5))
    succeed(*tune(tiny_set, tmp_path / "gentle", tmp_path / "loud.h5"))
    usual, given, gentle = (read_weights(tmp_path / run / "last.h5") for run in ("usual", "given", "gentle"))
    assert (usual.settings.lr, given.settings.lr) == (0.001, 0.5)
    assert gentle.settings.lr < 1e-5
    assert max(epoch.train_loss for epoch in gentle.state.history) < 1.5 * file.state.history[-1].train_loss


@pytest.mark.parametrize("stops", [[], [0, 2]], ids=["in one go", "continued"])
def test_the_best_is_the_start_until_an_epoch_beats_it(stops, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for colour, folder in enumerate(("red", "green")):
        write_tree(tmp_path, {f"colours/{folder}/{n}.jpg": photo(colour, n) for n in range(20)})
    succeed(*train_words("colours", "pretrained"))
    words = tune("colours", "run", "pretrained/best.h5", "--lr", 0.3, "--epochs", 2)
    for stop in stops:
        succeed(*words, "--steps", stop)
    assert "best.h5: the net of --init, which no epoch has beaten, validation error 0.0%" in succeed(*words).stdout
    assert_close(
        read_weights(tmp_path / "run/best.h5").weights, read_weights(tmp_path / "pretrained/best.h5").weights, 0
    )
    assert [line["epoch"] for line in metrics(tmp_path / "run")] == [1, 2]
    row = succeed("compare", "run").stdout.splitlines()[1].split()
    assert (row[1], *row[6:8]) == ("0.0%", "0", "of")
    (tmp_path / "run/data-path.json").unlink()  # the views take long
    succeed("report", "--cpu")
    assert "No epoch beat the net that it began with" in (tmp_path / "report.html").read_text(encoding="utf-8")

    save_random_weights(tmp_path / "blank.h5", TINY, ["green", "red"], seed=1)
    assert "best.h5: epoch" in succeed(*tune("colours", "better", "blank.h5", "--lr", 0.01)).stdout


@pytest.mark.parametrize("where", ["gpus", "ranks"])
def test_the_start_is_scored_on_two_gpus_and_by_two_ranks(where, tiny_set, tiny_run, tmp_path, gpus):
    words = train_words(tiny_set, tmp_path, *(["--gpus", *gpus, "--precision", "fp32"] if where == "gpus" else []))
    words += ["--init", str(tiny_run / "last.h5"), "--steps", "2"]
    assert (finish(start(words, 2))[0] if where == "ranks" else succeed(*words).exit_code) == 0
    best = read_weights(tmp_path / "best.h5")
    assert_close(best.weights, read_weights(tiny_run / "last.h5").weights, 0)
    assert best.state.start.val_loss == pytest.approx(metrics(tiny_run)[-1]["val_loss"], rel=1e-4)
