"""Buffers that reach past 2 and 4 GB, where an offset of 32 bits turns negative and then wraps round."""

from math import prod
from unittest import mock

import numpy as np
import pytest

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.batch import Share, SharedBatch
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.layers import activation
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.network.network import Network
from benchmarks.counts import without_trial
from benchmarks.estimate.cards import CARDS
from benchmarks.estimate.profile import profile_blocks
from tests.backends.planting import plant
from tests.gpusim.records import Launch
from tests.nets import CLASSES, TINY, build, logits, random_batch, random_mean

IMAGE_BYTES = TINY.input.size**2 * 3
PAST_2_GB, PAST_4_GB = 2**31 // IMAGE_BYTES + 1, 2**32 // IMAGE_BYTES + 1
LARGEST_BATCH = 5057


def agrees_with_upload(rows, is_cut, **options):
    network, batch = build(TINY, choose_devices([0]), **options), random_batch(TINY, CLASSES, len(rows))
    cache = network.devices[0].empty((PAST_4_GB + 1, *batch.pixels.shape[1:]), np.uint8)
    for row, pixels in zip(rows, batch.pixels, strict=True):
        network.devices[0].upload(pixels, cache[row])
    share = Share(cache, windows=np.column_stack([rows, batch.views.corners]) if is_cut else ())
    cached = SharedBatch(batch.labels, batch.views, batch.rows if is_cut else np.array(rows), [share])
    return np.array_equal(logits(network, cached), logits(network, batch))


@pytest.mark.parametrize("kernel", ["augment_im2col", "augment", "crop"])
def test_the_cache(kernel, machine, monkeypatch):
    machine.hardware.poisons_memory = False
    options = {"is_cut": kernel == "crop", "row_wise": kernel != "augment"}
    assert agrees_with_upload([0, PAST_2_GB - 1, PAST_2_GB, PAST_4_GB], **options)
    row = "window[0]" if kernel == "crop" else "view[0]"
    planted = plant(monkeypatch, f"size_t({row})", f"unsigned({row})")
    assert not agrees_with_upload([PAST_4_GB], **options)
    assert planted


def short_reaches(machine, batch_size=LARGEST_BATCH):
    """The kernels whose last blocks, run as machine code, stray or fail to reach the far end of a large operand."""
    machine.hardware.trace_only, machine.hardware.memory_bytes = True, 2**40
    model = read_model("alexnet")
    # With more blocks, the last of a kernel that strides over the maps has less far to go.
    with without_trial(), mock.patch.object(activation, "MAX_BIAS_PARTS", 2**14):
        network = Network(model, 1000, random_mean(model), choose_devices([0], precision="fp32"), batch_size)
    one = random_batch(model, 1000, 1)
    cache = network.devices[0].empty(one.pixels.shape, np.uint8)
    machine.records = records = []
    network.train(SharedBatch(one.labels, one.views, one.rows, [Share(cache)]), 0, 0.01)

    short, far = set(), set()
    for record in records:
        large = {number: region.size for number, region in enumerate(record.regions) if region.size > 2**31}
        if not (large and isinstance(record.detail, Launch)):
            continue
        far.add(record.name)
        try:
            reach = profile_blocks(record, CARDS["h100"], [prod(record.detail.grid) - 1]).reach
        except IndexError:
            reach = {}
        if any(reach.get(number, 0) < 0.9 * size for number, size in large.items()):
            short.add(record.name)
    return short, far


@pytest.mark.parametrize(
    ("specialised", "kernels"),
    [
        (True, {"augment_im2col", "fused_activation_tiled", "fused_activation_backward_quad"}),
        (False, {"augment", "im2col", "fused_activation_backward"}),
    ],
)
def test_the_largest_batch(specialised, kernels, machine, monkeypatch):
    from alexnet_cupy.backends.cuda.operations import CudaStream

    monkeypatch.setattr(CudaStream, "uses_specialised_kernels", specialised)
    assert short_reaches(machine) == (set(), kernels | {"fused_activation", "col2im", "col2im_activation_backward"})
    with pytest.raises(AlexNetError, match=r"over 2\^31"):
        short_reaches(machine, batch_size=LARGEST_BATCH + 1)


def test_an_offset_in_bytes_of_32_bits_is_found(machine, monkeypatch):
    offset = "(image * OUT_HEIGHT + first_y + row) * RUN"
    plant(monkeypatch, f"patches + {offset}", f"(Real*)((char*)patches + 4u * {offset})")
    assert short_reaches(machine)[0] == {"augment_im2col"}
