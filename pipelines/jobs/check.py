"""`check`: tests, one after another, every part that can run on this machine's GPUs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from alexnet_cupy.backends.devices import NoGpuError, choose_devices, count_gpus, describe
from alexnet_cupy.backends.interface import Device, Precision
from alexnet_cupy.batch import Scores
from alexnet_cupy.checks.findings import Finding, check_jpeg_engine, check_one_cupy
from alexnet_cupy.checks.whole_step import check_steps, trial_network, without_idle_biases
from alexnet_cupy.config import Decoder, LoaderOptions
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from alexnet_cupy.pipelines.dataset.split import Split, open_split
from alexnet_cupy.pipelines.feeds.loaders import MAX_GREY_LEVELS, Sampling, has_dali, open_feeds
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan

CLASSES = 1001  # one more than ImageNet, so that the logits need padding
PARTS = ("devices", "kernels", "whole step", "two-device exchange", "cache", "DALI feed")
BATCH_SIZE, BATCHES = 7, 6  # for the feeds: of 16 images, the third batch is short and the fourth starts an epoch


def check(name: str, batch_size: int, gpus: list[int], cpu: bool, precision: Precision | None) -> Iterator[Finding]:
    model = without_idle_biases(read_model(name))
    yield from check_one_cupy()  # first, since CuPy may then fail in any way
    try:
        if cpu and not gpus:
            raise NoGpuError("--cpu was given")
        ids = gpus or [0, min(1, count_gpus() - 1)][: model.columns]
    except NoGpuError as error:
        yield Finding("skipped", PARTS[0], str(error))
        yield from (Finding("skipped", part, "needs a GPU") for part in PARTS[1:])
        return
    devices = choose_devices(ids, cpu, precision)

    from alexnet_cupy.backends.cuda.device import compute_capability, driver_version
    from alexnet_cupy.checks.kernels import EXTRA_LAYERS, check_kernels

    def guarded(part: str, run: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
        try:
            yield from run()
        except Exception as error:  # any error from the driver or a library is this part's result
            yield Finding("failed", part, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")

    trial = (model, CLASSES, ids, devices[0].precision, batch_size)
    yield Finding("passed", "devices", f"{describe(devices)}; the driver supports CUDA {driver_version()}")
    yield from guarded("kernels", lambda: check_kernels(*trial, extra=read_model(str(EXTRA_LAYERS))))
    yield from guarded("whole step", lambda: check_steps(*trial))
    with TemporaryDirectory() as folder:
        split = open_split(synthetic_set(Path(folder), model.input.size, train=2, val=1), "train")
        yield from guarded("cache", lambda: [_check_cache(model, devices, split, "pillow")])
        yield from guarded("DALI feed", lambda: _check_dali(model, devices, split))
    if has_dali():
        yield from check_jpeg_engine(compute_capability(ids[0]))


def _check_cache(model: ModelSpec, devices: Sequence[Device], split: Split, loader: Decoder) -> Finding:
    """Two epochs must give the same losses whether the cache holds none of the images, some, or all."""
    network = trial_network(model, CLASSES, devices, BATCH_SIZE)
    plan = TrainingPlan(model, len(split), BATCH_SIZE, 0, split.eigenvalues, split.eigenvectors)

    def losses(share: float) -> list[Scores]:
        options = LoaderOptions(loader=loader, cache_gb=share * len(split) * split.size**2 * 3 / 1e9)
        sampling = Sampling(split, plan.batch_plans(), len(split))
        with open_feeds(loader, options, network.input_stage, [sampling]) as (batches,):
            # All are queued before any is awaited, as in training, to test that none is overwritten too early.
            for step, batch in enumerate(islice(batches, BATCHES)):
                network.train(batch, step, lr=0)
            return network.collect(everything=True)

    part = "cache, filled by DALI" if loader == "dali" else "cache"
    if losses(0) == losses(0.35) == losses(2):
        return Finding("passed", part, "the same bits with none, some or all of the images cached")
    if loader == "dali":  # nvJPEG may give an image to the hardware decoder or to a kernel, and these round differently
        detail = "its size changes the last bits, so resume with the same --cache-gb, or try --hw-decoder-load 0"
        return Finding("warning", part, detail)
    return Finding("failed", part, "the losses depend on how many images are cached")


def _check_dali(model: ModelSpec, devices: Sequence[Device], split: Split) -> Iterator[Finding]:
    if not has_dali():
        yield Finding("skipped", PARTS[-1], "DALI is not installed")
        return
    from alexnet_cupy.pipelines.feeds import dali_feed

    crop, load = model.input.crop, LoaderOptions.hw_decoder_load
    decoders = [dali_feed.Decoder(device, crop, len(split), 2, load) for device in devices]
    with ThreadPoolExecutor(2) as threads:
        apart = dali_feed.grey_levels_apart(decoders, split, BATCH_SIZE, threads)
    yield Finding.within(PARTS[-1], apart, MAX_GREY_LEVELS, "grey levels from Pillow's")
    if apart <= MAX_GREY_LEVELS:
        yield _check_cache(model, devices, split, "dali")
