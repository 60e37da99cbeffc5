from itertools import islice

import numpy as np
import pytest
from nvidia import dali

from alexnet_cupy.backends.choice import choose_devices
from alexnet_cupy.pipelines import dali_feed, feeds, open_split
from alexnet_cupy.pipelines.plan import TrainingPlan
from alexnet_cupy.pipelines.synthetic import synthetic_set
from tests.commands import refusal, succeed, train_words
from tests.conftest import SIMULATED
from tests.nets import TINY, build, devices_for, random_mean


def inputs_seen(options, devices, split, model=TINY):
    """Each device's input maps and labels over 5 steps, the third of them short."""
    network = build(model, devices, batch_size=16, classes=8, learning=False)
    plan = TrainingPlan(model, len(split), 16, 0, split.eigenvalues, split.eigenvectors)
    seen, labels = [], []
    with feeds.open_feeds(options, network, random_mean(model), [(split, plan.draws())]) as (batches,):
        for batch in islice(batches, 5):
            network.infer(batch)
            network.collect(everything=True)
            seen.append([maps.device.download(maps.value).astype(np.float32) for maps in network.intake.images])
            labels += list(batch.labels)
    return np.array(seen) / model.input.scale, labels


@pytest.mark.parametrize("place", ["cpu", "two gpus"])
@pytest.mark.parametrize("options", [feeds.FeedOptions("dali"), feeds.FeedOptions("pillow")], ids=["dali", "cached"])
def test_every_feed_shows_the_same_pixels(options, place, tiny_set, request):
    split = open_split(tiny_set, "train")
    expected, labels = inputs_seen(feeds.FeedOptions("pillow", may_cache=False), devices_for("cpu", request), split)
    found, found_labels = inputs_seen(options, devices_for(place, request), split)
    assert (found_labels, len(labels)) == (labels, 72)
    assert not found[2, :, 8:].any()
    if SIMULATED or place == "cpu" or options.loader == "pillow":
        assert np.abs(found - expected).max() < 1e-3
    else:  # nvJPEG rounds differently
        assert np.abs(found - expected).mean() < 1.5


@pytest.mark.parametrize(("size", "crop"), [(24, 24), (57, 24)])
def test_dali_reaches_every_offset(size, crop, tmp_path):
    model = TINY.model_copy(update={"input": TINY.input.model_copy(update={"size": size, "crop": crop})})
    split = open_split(synthetic_set(tmp_path, size, 10, 1), "train")
    dalis, pillows = (
        inputs_seen(feeds.FeedOptions(name), choose_devices(cpu=True), split, model)[0] for name in ("dali", "pillow")
    )
    assert np.abs(dalis - pillows).max() < 1e-3


def test_the_gpu_graph_serialises():
    pipeline = getattr(dali.Pipeline, "real", dali.Pipeline)(batch_size=4, num_threads=1, device_id=None)
    with pipeline:
        crops = dali_feed.define_graph(iter(()), TINY.input, random_mean(TINY), True, True, 0.5)
    pipeline.set_outputs(crops)
    graph = pipeline.serialize()
    assert crops.device == "gpu"
    assert all(word in graph for word in (b"mixed", b"hw_decoder_load", b"CropMirrorNormalize"))
    assert {"CropMirrorNormalize", "Constant"} <= set(dali.backend.RegisteredGPUOps())


def spoil_dali(monkeypatch, spoil):
    define_graph = dali_feed.define_graph
    monkeypatch.setattr(dali_feed, "define_graph", lambda *arguments: spoil(define_graph(*arguments)))


@pytest.mark.parametrize(
    "spoil", [lambda crops: dali.fn.flip(crops), lambda crops: crops * float("nan")], ids=["mirrored", "nan"]
)
def test_train_stops_if_dalis_first_batch_is_wrong(spoil, tiny_set, tmp_path, monkeypatch):
    spoil_dali(monkeypatch, spoil)
    assert "first batch differs from Pillow's" in refusal(*train_words(tiny_set, tmp_path, "--loader", "dali"))


def test_but_not_for_a_decoders_rounding(tiny_set, tmp_path, monkeypatch):
    spoil_dali(monkeypatch, lambda crops: crops + 2 * TINY.input.scale)
    assert "step 1 of" in succeed(*train_words(tiny_set, tmp_path, "--loader", "dali", "--steps", 1)).stdout


def test_without_dali_a_gpu_is_fed_by_pillow(tiny_set, tmp_path, gpus, monkeypatch):
    monkeypatch.setattr(feeds, "has_dali", lambda: False)
    words = train_words(tiny_set, tmp_path, "--gpus", *gpus, "--steps", 1)
    assert "DALI is not installed" in refusal(*words, "--loader", "dali")
    assert "fed by Pillow" in succeed(*words).stderr
