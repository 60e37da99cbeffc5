"""The DALI feed: nvJPEG decodes on the GPU, DALI crops, mirrors and lights there, and CuPy borrows the result."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia import dali

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import Augmentations, CropBatch
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.pipelines.dataset.split import Split
from alexnet_cupy.pipelines.feeds.plan import BatchPlan


@dataclass(frozen=True)
class JpegBatch:
    labels: NDArray[np.int32]
    views: Augmentations
    inputs: tuple[Any, ...]
    """As `define_graph`'s source gives them."""
    memory: object
    """What the inputs point into. DALI reads it later, on a thread of its own."""


def jpeg_batches(split: Split, draws: Iterable[BatchPlan], spec: InputSpec, threads: Executor) -> Iterator[JpegBatch]:
    """The inputs are made DALI's own here, since it would convert them one by one on the training thread."""
    tensors, room = dali.tensors, np.float32(max(spec.size - spec.crop, 1))
    for draw in draws:
        jpegs, views = split.jpegs(draw.rows, threads), draw.views
        top, left = (offset.astype(np.float32) / room for offset in (views.top, views.left))
        numbers = (top, left, views.mirror.astype(np.int32), -views.lighting)
        encoded = tensors.TensorListCPU([tensors.TensorCPU(jpeg) for jpeg in jpegs], contiguous=False)
        yield JpegBatch(
            split.labels[draw.rows], views, (encoded, *map(tensors.TensorListCPU, numbers)), (jpegs, numbers)
        )


def define_graph(source: Iterator[tuple[Any, ...]], crop: int, on_gpu: bool, half: bool, decoder_load: float) -> Any:
    """Section 4.1, inside a current pipeline. DALI draws nothing itself: the plan comes through `source`.

    The mean image is left to the network's `augment`. Subtracting it here would turn whole photos into floats,
    where DALI has a fast kernel for bytes.
    """
    fn, types = dali.fn, dali.types
    jpegs, top, left, mirror, minus_lighting = fn.external_source(source=source, num_outputs=5, no_copy=True)
    # Two pipelines run at once, so neither may pin its threads to cores.
    decoder = {"device": "mixed", "hw_decoder_load": decoder_load, "affine": False} if on_gpu else {}
    return fn.crop_mirror_normalize(
        fn.decoders.image(jpegs, output_type=types.RGB, **decoder),
        crop=(crop, crop),
        crop_pos_y=top,
        crop_pos_x=left,
        mirror=mirror,
        mean=minus_lighting,
        dtype=types.FLOAT16 if half else types.FLOAT,
        output_layout="HWC",
    )


def crop_batches(
    jpegs: Iterator[JpegBatch], crop: int, device: Device, batch_size: int, threads: int, decoder_load: float
) -> Generator[CropBatch, None, None]:
    """`jpegs` must not end: DALI reads ahead of what is asked of it."""
    given: deque[JpegBatch] = deque()

    def source() -> Iterator[tuple[Any, ...]]:
        for batch in jpegs:
            given.append(batch)
            yield batch.inputs

    on_gpu = device.gpu_id is not None
    try:
        # Only the dynamic executor leaves an output alone for as long as it is referenced.
        pipeline = dali.Pipeline(batch_size=batch_size, num_threads=threads, device_id=device.gpu_id, exec_dynamic=True)
        with pipeline:
            # DALI has no bfloat16. float16 holds a lit pixel to an eighth of a grey level.
            pipeline.set_outputs(define_graph(source(), crop, on_gpu, device.dtype.itemsize == 2, decoder_load))
        while True:
            (crops,) = pipeline.run(device.feed if on_gpu else None)
            batch = given.popleft()
            yield CropBatch(batch.labels, batch.views, crops.as_tensor(), keep_alive=(crops, batch))
    except RuntimeError as error:
        cause = " ".join(str(error).partition("Stacktrace")[0].split())[-300:]
        raise AlexNetError(f"DALI failed ({cause}). Run `alexnet-cupy check`, or use --loader pillow.") from error
