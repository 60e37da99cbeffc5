"""`check`: tests, one after another, every part that can run on this machine's GPUs."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from alexnet_cupy.backends.devices import NoGpuError, choose_devices, count_gpus, describe
from alexnet_cupy.backends.interface import Device, Precision
from alexnet_cupy.checks.findings import Finding, check_jpeg_engine, check_one_cupy
from alexnet_cupy.checks.whole_step import check_steps, without_idle_biases
from alexnet_cupy.config import LoaderOptions
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.pipelines.dataset.examples import synthetic_set
from alexnet_cupy.pipelines.dataset.split import open_split
from alexnet_cupy.pipelines.feeds.loaders import MAX_GREY_LEVELS, grey_levels_apart, has_dali
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan

CLASSES = 1001  # one more than ImageNet, so that the logits need padding
PARTS = ("devices", "kernels", "whole step", "two-device exchange", "DALI feed")
BATCH_SIZE, BATCHES = 7, 6  # for DALI: of 24 images, the fourth batch is short and the fifth starts an epoch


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
    yield from guarded("DALI feed", lambda: [_check_dali_feed(model, devices[0])])
    if has_dali():
        yield from check_jpeg_engine(compute_capability(ids[0]))


def _check_dali_feed(model: ModelSpec, device: Device) -> Finding:
    if not has_dali():
        return Finding("skipped", PARTS[-1], "DALI is not installed")
    from alexnet_cupy.pipelines.feeds.dali_feed import crop_batches, jpeg_batches

    with TemporaryDirectory() as folder, ThreadPoolExecutor(2) as threads:
        split, spec = (open_split(synthetic_set(Path(folder), model.input.size, train=3, val=1), "train"), model.input)
        plan = TrainingPlan(model, len(split), BATCH_SIZE, 0, split.eigenvalues, split.eigenvectors)
        jpegs = jpeg_batches(split, plan.batch_plans(), spec, threads)
        with closing(crop_batches(jpegs, spec.crop, device, BATCH_SIZE, 2, LoaderOptions.hw_decoder_load)) as feed:
            # All batches are fetched before any is read, as in training, to test that DALI does not overwrite them.
            batches = list(islice(feed, BATCHES))
            apart = max(
                grey_levels_apart(batch, batch_plan, split, spec.crop, device, threads)
                for batch, batch_plan in zip(batches, plan.batch_plans(), strict=False)
            )
    return Finding.within(PARTS[-1], apart, MAX_GREY_LEVELS, "grey levels from Pillow's")
