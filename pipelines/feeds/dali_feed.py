"""The DALI data loader: nvJPEG decodes on the GPU, DALI augments there, and CuPy uses the result without a copy."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from nvidia import dali

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.batch import Augmentations, CropBatch
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.schema import InputSpec
from alexnet_cupy.pipelines.dataset.split import Split
from alexnet_cupy.pipelines.feeds.plan import BatchPlan


class JpegBatch(NamedTuple):
    labels: NDArray[np.int32]
    views: Augmentations
    inputs: tuple[Any, ...]
    """The five outputs of the external source in `define_graph`."""
    memory: object
    """Keeps alive the memory that the inputs point into, which DALI reads later on another thread."""


def jpeg_batches(split: Split, plans: Iterable[BatchPlan], spec: InputSpec, threads: Executor) -> Iterator[JpegBatch]:
    """Yields the inputs as DALI tensors, because DALI would convert them one by one on the training thread."""
    tensors, room = dali.tensors, np.float32(max(spec.size - spec.crop, 1))
    for batch_plan in plans:
        jpegs, views = split.jpegs(batch_plan.rows, threads), batch_plan.views
        top, left = (offset.astype(np.float32) / room for offset in (views.top, views.left))
        numbers = (top, left, views.mirror.astype(np.int32), -views.lighting)
        encoded = tensors.TensorListCPU([tensors.TensorCPU(jpeg) for jpeg in jpegs], contiguous=False)
        inputs = (encoded, *map(tensors.TensorListCPU, numbers))
        yield JpegBatch(split.labels[batch_plan.rows], views, inputs, memory=(jpegs, numbers))


def define_graph(source: Iterator[tuple[Any, ...]], crop: int, on_gpu: bool, half: bool, decoder_load: float) -> Any:
    """Adds section 4.1's augmentation to the current pipeline. All random choices come from `source`, not from DALI.

    The network's `augment` subtracts the mean image. Doing so here would convert whole photos to floats, and lose
    DALI's fast kernel for bytes.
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
    """Runs the DALI pipeline. `jpegs` must be endless, because DALI prefetches."""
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
            # DALI has no bfloat16. float16 holds a colour-shifted pixel to within an eighth of a grey level.
            pipeline.set_outputs(define_graph(source(), crop, on_gpu, device.dtype.itemsize == 2, decoder_load))
        while True:
            (crops,) = pipeline.run(device.feed if on_gpu else None)
            batch = given.popleft()
            yield CropBatch(batch.labels, batch.views, crops.as_tensor(), keep_alive=(crops, batch))
    except RuntimeError as error:
        cause = " ".join(str(error).partition("Stacktrace")[0].split())[-300:]
        raise AlexNetError(f"DALI failed ({cause}). Run `alexnet-cupy check`, or use --loader pillow.") from error
