import gc
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from unittest.mock import Mock

import numpy as np
import pytest

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.config import LoaderOptions
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from alexnet_cupy.pipelines.dataset.images import BATCHES_AHEAD
from alexnet_cupy.pipelines.dataset.split import decoder
from alexnet_cupy.pipelines.feeds import loaders
from alexnet_cupy.pipelines.feeds.cache import ImageCache
from alexnet_cupy.pipelines.feeds.loaders import Sampling, host_batches, pinned_buffers
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan
from tests.commands import refusal, succeed, train_words
from tests.conftest import SIMULATED
from tests.nets import TINY, build, devices_for

DALI, PILLOW = (LoaderOptions(loader=name, no_cache=True) for name in ("dali", "pillow"))
OPTIONS = {
    f"{loader}, {images} cached": LoaderOptions(loader=loader, cache_gb=images * 28 * 28 * 3 / 1e9)
    for loader in ("dali", "pillow")
    for images in (0, 13, 99)
}
STREAM_BY_DALI = ("--loader", "dali", "--no-cache")


def plan_for(split, model=TINY):
    return TrainingPlan(model, len(split), 16, 0, split.eigenvalues, split.eigenvectors).batch_plans()


def inputs_seen(options, devices, split, model=TINY):
    """What each device's first layer reads, and the labels, over 5 steps, the third of them short."""
    network = build(model, devices, batch_size=16, classes=8)
    seen, labels = [], []
    sampling = Sampling(split, plan_for(split, model), len(split))
    with loaders.open_feeds(options.loader, options, network.input_stage, [sampling]) as (batches,):
        for batch in islice(batches, 5):
            network.train(batch, step=0, lr=0)
            network.collect(everything=True)
            patches = [maps.device.download(maps.patches.values[0]) for maps in network.input_stage.images]
            seen.append(np.float32(patches))
            labels += list(batch.labels)
    return np.array(seen) / model.input.scale, labels


@pytest.mark.parametrize("place", ["cpu", "two gpus"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_every_feed_shows_the_same_pixels(options, place, tiny_set, request):
    split = open_split(tiny_set, "train")
    expected, labels = inputs_seen(PILLOW, devices_for("cpu", request), split)
    found, found_labels = inputs_seen(options, devices_for(place, request), split)
    assert (found_labels, len(labels)) == (labels, 72)
    assert found[2, :, 7].any() and not found[2, :, 8:].any()
    if SIMULATED or place == "cpu" or options.loader != "dali":
        assert np.abs(found - expected).max() < 1e-3
    else:  # nvJPEG rounds differently
        assert np.abs(found - expected).mean() < 1.5


@pytest.mark.parametrize(("size", "crop"), [(24, 24), (57, 24)])
def test_dali_reaches_every_offset(size, crop, tmp_path):
    model = TINY.model_copy(update={"input": TINY.input.model_copy(update={"size": size, "crop": crop})})
    split = open_split(synthetic_set(tmp_path, size, 10, 1), "train")
    dalis, pillows = (inputs_seen(options, choose_devices(cpu=True), split, model)[0] for options in (DALI, PILLOW))
    assert np.abs(dalis - pillows).max() < 1e-3


@pytest.mark.parametrize("claimed", [BATCHES_AHEAD, BATCHES_AHEAD - 1])
def test_a_pinned_buffer_is_not_refilled_while_a_card_may_read_it(claimed, tiny_set, machine):
    split, network = open_split(tiny_set, "train"), build(TINY, choose_devices([0]), batch_size=16, classes=8)
    with ThreadPoolExecutor(1) as thread:
        routes = map(ImageCache(split.labels, [()], False).route, plan_for(split))
        pinned = pinned_buffers(network.input_stage, claimed)
        batches = host_batches(decoder(split, thread), routes, TINY.input, pinned)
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
        outputs = dali_feed.define_graph(TINY.input.crop, True, 0.5)
    pipeline.set_outputs(*outputs)
    graph = pipeline.serialize()
    assert [output.device for output in outputs] == ["gpu", "gpu"]
    assert all(word in graph for word in (b"mixed", b"hw_decoder_load", b"Slice"))
    assert "Slice" in dali.backend.RegisteredGPUOps()


def spoil_dali(monkeypatch, spoil, pipelines=range(4)):
    """On two GPUs, the pipelines are numbered 0 and 1 for training, and 2 and 3 for validation."""
    dali, dali_feed = import_dali()
    define_graph, numbers = dali_feed.define_graph, count()

    def spoilt(*arguments):
        outputs = define_graph(*arguments)
        return spoil(dali, *outputs) if next(numbers) in pipelines else outputs

    monkeypatch.setattr(dali_feed, "define_graph", spoilt)


FAULTS = {
    "mirrored crops": lambda dali, photos, crops: (photos, dali.fn.flip(crops)),
    "mirrored photos": lambda dali, photos, crops: (dali.fn.flip(photos), crops),
    "floats": lambda dali, photos, crops: (photos, crops * 1.0),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("pipeline", [0, 3])
def test_train_stops_if_dali_is_wrong_on_either_gpu(fault, pipeline, tiny_set, tmp_path, gpus, monkeypatch):
    spoil_dali(monkeypatch, FAULTS[fault], [pipeline])
    words = train_words(tiny_set, tmp_path, "--gpus", *gpus, *STREAM_BY_DALI)
    assert "first batch differs from Pillow's" in refusal(*words)


def test_but_not_for_a_decoders_rounding(tiny_set, tmp_path, monkeypatch):
    spoil_dali(monkeypatch, lambda dali, *outputs: [each | dali.types.Constant(3).uint8() for each in outputs])
    assert "step 1 of" in succeed(*train_words(tiny_set, tmp_path, *STREAM_BY_DALI, "--steps", 1)).stdout


@pytest.mark.parametrize(
    "fault", [FAULTS["mirrored crops"], *(Mock(side_effect=kind) for kind in (RuntimeError, ValueError))]
)
def test_unless_dali_was_asked_for_pillow_stands_in(fault, tiny_set, tmp_path, gpus, monkeypatch):
    spoil_dali(monkeypatch, fault)
    log = succeed(*train_words(tiny_set, tmp_path, "--gpus", *gpus, "--steps", 1)).stderr
    assert "Warning: Pillow will decode" in log
    assert "fed by Pillow" in log


def test_a_batch_may_outlive_its_device(tiny_set, machine):
    """As when a traceback holds both."""
    split, network = open_split(tiny_set, "train"), build(TINY, choose_devices([0]), batch_size=16, classes=8)
    with loaders.open_feeds("dali", DALI, network.input_stage, [Sampling(split, plan_for(split), 40)]) as (batches,):
        batch = next(batches)
    del network
    gc.collect()
    del batch
    assert not machine.faults


@pytest.mark.parametrize(("ids", "cached", "usual"), [([0], 0, 16), ([0, 1], 0, 8), ([0, 1], 10, 4), ([0, 1], 99, 16)])
def test_dalis_first_batch_has_the_usual_size(ids, cached, usual, tiny_set, machine, monkeypatch):
    """It fixes how many images of every later batch go to the hardware decoder."""
    _, dali_feed = import_dali()
    monkeypatch.setattr(dali_feed, "read_jpegs", read := Mock(wraps=dali_feed.read_jpegs))
    split, network = open_split(tiny_set, "train"), build(TINY, choose_devices(ids), batch_size=4, classes=8)
    options = LoaderOptions(cache_gb=(cached + 0.5) * 28 * 28 * 3 / 1e9)
    with loaders.open_feeds("dali", options, network.input_stage, [Sampling(split, plan_for(split), 40)]):
        assert [len(call.args[1][0].passing) for call in read.call_args_list] == [usual, 16, 3] * len(ids)


def test_without_dali_a_gpu_is_fed_by_pillow(tiny_set, tmp_path, gpus, monkeypatch):
    monkeypatch.setattr(loaders, "has_dali", lambda: False)
    words = train_words(tiny_set, tmp_path, "--gpus", *gpus, "--steps", 1)
    assert "DALI is not installed" in refusal(*words, "--loader", "dali")
    assert "fed by Pillow" in succeed(*words).stderr
