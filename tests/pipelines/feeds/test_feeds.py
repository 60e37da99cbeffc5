from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.config import LoaderOptions
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset.decoding import BATCHES_AHEAD, decoder
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from alexnet_cupy.pipelines.feeds import loaders
from alexnet_cupy.pipelines.feeds.loaders import pixel_batches
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan
from tests.commands import refusal, succeed, train_words
from tests.conftest import SIMULATED
from tests.nets import TINY, build, devices_for

DALI, PILLOW = (LoaderOptions(loader=name, no_cache=True) for name in ("dali", "pillow"))
STREAM_BY_DALI = ("--loader", "dali", "--no-cache")


def plan_for(split, model=TINY):
    return TrainingPlan(model, len(split), 16, 0, split.eigenvalues, split.eigenvectors).batch_plans()


def inputs_seen(options, devices, split, model=TINY):
    """What each device's first layer reads, and the labels, over 5 steps, the third of them short."""
    network = build(model, devices, batch_size=16, classes=8)
    seen, labels = [], []
    with loaders.open_feeds(
        options.loader or "pillow", options, network.input_stage, [(split, plan_for(split, model))]
    ) as (batches,):
        for batch in islice(batches, 5):
            network.train(batch, step=0, lr=0)
            network.collect(everything=True)
            patches = [maps.device.download(maps.patches.values[0]) for maps in network.input_stage.images]
            seen.append(np.float32(patches))
            labels += list(batch.labels)
    return np.array(seen) / model.input.scale, labels


@pytest.mark.parametrize("place", ["cpu", "two gpus"])
@pytest.mark.parametrize("options", [DALI, PILLOW, LoaderOptions()], ids=["dali", "pillow", "cached"])
def test_every_feed_shows_the_same_pixels(options, place, tiny_set, request):
    split = open_split(tiny_set, "train")
    expected, labels = inputs_seen(PILLOW, devices_for("cpu", request), split)
    found, found_labels = inputs_seen(options, devices_for(place, request), split)
    assert (found_labels, len(labels)) == (labels, 72)
    assert found[2, :, 7].any() and not found[2, :, 8:].any()
    if SIMULATED or place == "cpu" or options is not DALI:
        assert np.abs(found - expected).max() < 1e-3
    else:  # nvJPEG rounds differently
        assert np.abs(found - expected).mean() < 1.5


@pytest.mark.parametrize(("size", "crop"), [(24, 24), (57, 24)])
def test_dali_reaches_every_offset(size, crop, tmp_path):
    model = TINY.model_copy(update={"input": TINY.input.model_copy(update={"size": size, "crop": crop})})
    split = open_split(synthetic_set(tmp_path, size, 10, 1), "train")
    dalis, pillows = (inputs_seen(options, choose_devices(cpu=True), split, model)[0] for options in (DALI, PILLOW))
    assert np.abs(dalis - pillows).max() < 1e-3


@pytest.mark.parametrize("loader", ["dali", "pillow"])
def test_a_set_that_fits_stays_on_the_device_with_either_loader(loader, tiny_set, tmp_path, machine):
    words = ("--gpus", 0, "--loader", loader, "--epochs", 1)
    assert "All 56 images are decoded and in memory" in succeed(*train_words(tiny_set, tmp_path / "a", *words)).stderr
    assert not machine.launches["DALI's output"]
    assert "Streaming 56 images" in succeed(*train_words(tiny_set, tmp_path / "b", *words, "--no-cache")).stderr
    assert bool(machine.launches["DALI's output"]) == (loader == "dali")


@pytest.mark.parametrize("claimed", [BATCHES_AHEAD, BATCHES_AHEAD - 1])
def test_a_pinned_buffer_is_not_refilled_while_a_card_may_read_it(claimed, tiny_set, machine):
    split, network = open_split(tiny_set, "train"), build(TINY, choose_devices([0]), batch_size=16, classes=8)
    with ThreadPoolExecutor(1) as thread:
        batches = pixel_batches(
            split, decoder(split, thread), plan_for(split), network.input_stage.pinned_buffers(claimed)
        )
        coming = list(islice(batches, BATCHES_AHEAD))
        for _ in range(30):  # as `read_ahead` would, were it always as far ahead as it may be
            coming.append(next(batches))
            network.infer(coming.pop(0))
            network.collect()
        network.collect(everything=True)
    assert any("host changed pinned memory" in fault for fault in machine.faults) == (claimed < BATCHES_AHEAD)
    machine.faults.clear()


def import_dali():
    """Not at the top, so that the other feeds are tested without it."""
    from nvidia import dali

    from alexnet_cupy.pipelines.feeds import dali_feed

    return dali, dali_feed


def test_the_gpu_graph_serialises():
    dali, dali_feed = import_dali()
    pipeline = getattr(dali.Pipeline, "real", dali.Pipeline)(batch_size=4, num_threads=1, device_id=None)
    with pipeline:
        crops = dali_feed.define_graph(iter(()), TINY.input.crop, True, True, 0.5)
    pipeline.set_outputs(crops)
    graph = pipeline.serialize()
    assert crops.device == "gpu"
    assert all(word in graph for word in (b"mixed", b"hw_decoder_load", b"CropMirrorNormalize"))
    assert "CropMirrorNormalize" in dali.backend.RegisteredGPUOps()
    assert b"Arithmetic" not in graph  # which would turn whole photos into floats


def spoil_dali(monkeypatch, spoil):
    _, dali_feed = import_dali()
    define_graph = dali_feed.define_graph
    monkeypatch.setattr(dali_feed, "define_graph", lambda *arguments: spoil(define_graph(*arguments)))


@pytest.mark.parametrize(
    "spoil",
    [lambda crops: import_dali()[0].fn.flip(crops), lambda crops: crops * float("nan")],
    ids=["mirrored", "nan"],
)
def test_train_stops_if_dalis_first_batch_is_wrong(spoil, tiny_set, tmp_path, monkeypatch):
    spoil_dali(monkeypatch, spoil)
    assert "first batch differs from Pillow's" in refusal(*train_words(tiny_set, tmp_path, *STREAM_BY_DALI))


def test_but_not_for_a_decoders_rounding(tiny_set, tmp_path, monkeypatch):
    spoil_dali(monkeypatch, lambda crops: crops + 2)
    assert "step 1 of" in succeed(*train_words(tiny_set, tmp_path, *STREAM_BY_DALI, "--steps", 1)).stdout


def test_without_dali_a_gpu_is_fed_by_pillow(tiny_set, tmp_path, gpus, monkeypatch):
    monkeypatch.setattr(loaders, "has_dali", lambda: False)
    words = train_words(tiny_set, tmp_path, "--gpus", *gpus, "--steps", 1)
    assert "DALI is not installed" in refusal(*words, "--loader", "dali")
    assert "fed by Pillow" in succeed(*words).stderr
