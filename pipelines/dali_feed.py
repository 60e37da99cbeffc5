"""The DALI feed: nvJPEG decodes on the GPU, DALI augments there, and CuPy borrows the result."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia import dali

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import CropBatch
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.pipelines.packed import Split
from alexnet_cupy.pipelines.plan import Draw

READS_PER_TASK = 16


@dataclass(frozen=True)
class JpegBatch:
    labels: NDArray[np.int32]
    inputs: tuple[Any, ...]
    """As `define_graph`'s source gives them."""


def jpeg_batches(split: Split, draws: Iterable[Draw], spec: InputSpec, threads: Executor) -> Iterator[JpegBatch]:
    """Several threads read, because a cold disk or NFS answers many requests as fast as one."""

    def read(rows: NDArray[np.int64]) -> list[NDArray[np.uint8]]:
        return [np.frombuffer(split.jpeg(row), np.uint8) for row in rows.tolist()]

    room = np.float32(max(spec.size - spec.crop, 1))
    for draw in draws:
        tasks = np.split(draw.rows, range(READS_PER_TASK, len(draw.rows), READS_PER_TASK))
        jpegs, views = [jpeg for task in threads.map(read, tasks) for jpeg in task], draw.views
        top, left = (offset.astype(np.float32) / room for offset in (views.top, views.left))
        yield JpegBatch(split.labels[draw.rows], (jpegs, top, left, views.mirror.astype(np.int32), -views.lighting))


def define_graph(
    source: Iterator[tuple[Any, ...]],
    spec: InputSpec,
    mean: NDArray[np.float32],
    on_gpu: bool,
    half: bool,
    hardware_share: float,
) -> Any:
    """Section 4.1, inside a current pipeline. DALI draws nothing itself: the plan comes through `source`."""
    fn, types = dali.fn, dali.types
    jpegs, top, left, mirror, minus_lighting = fn.external_source(source=source, num_outputs=5)
    # Two pipelines run at once, so neither may pin its threads to cores.
    decoder = {"device": "mixed", "hw_decoder_load": hardware_share, "affine": False} if on_gpu else {}
    images = fn.decoders.image(jpegs, output_type=types.RGB, **decoder)
    centred = images - types.Constant(mean, layout="HWC", device="gpu" if on_gpu else "cpu")
    return fn.crop_mirror_normalize(
        centred,
        crop=(spec.crop, spec.crop),
        crop_pos_y=top,
        crop_pos_x=left,
        mirror=mirror,
        mean=minus_lighting,
        std=[1 / scale for scale in spec.channel_scales],
        dtype=types.FLOAT16 if half else types.FLOAT,
        output_layout="HWC",
    )


def crop_batches(
    jpegs: Iterator[JpegBatch],
    spec: InputSpec,
    mean: NDArray[np.float32],
    device: Device,
    batch_size: int,
    threads: int,
    hardware_share: float,
) -> Generator[CropBatch, None, None]:
    """`jpegs` must not end: DALI reads ahead of what is asked of it."""
    labels: deque[NDArray[np.int32]] = deque()

    def source() -> Iterator[tuple[Any, ...]]:
        for batch in jpegs:
            labels.append(batch.labels)
            yield batch.inputs

    on_gpu = device.gpu_id is not None
    try:
        # Only the dynamic executor leaves an output alone for as long as it is referenced.
        pipeline = dali.Pipeline(batch_size=batch_size, num_threads=threads, device_id=device.gpu_id, exec_dynamic=True)
        with pipeline:
            # DALI has no bfloat16. float16 is finer, so rounding twice loses next to nothing.
            pipeline.set_outputs(define_graph(source(), spec, mean, on_gpu, device.dtype.itemsize == 2, hardware_share))
        while True:
            (crops,) = pipeline.run(device.feed if on_gpu else None)
            yield CropBatch(labels.popleft(), crops.as_tensor())
    except RuntimeError as error:
        cause = " ".join(str(error).partition("Stacktrace")[0].split())[-300:]
        raise AlexNetError(f"DALI failed ({cause}). Run `alexnet-cupy check`, or use --loader pillow.") from error
