"""No operation loses a NaN, or a run that diverges could go unnoticed; and none spreads one where the CPU does not."""

import numpy as np
import pytest

from alexnet_cupy.backends.interface import ARITHMETIC, Patches, SgdParameter
from tests.backends.planting import plant
from tests.nets import CLASSES, TINY
from tests.zoo import NORMALISED, ODD, unused_operations

# The places among each operation's arguments of its floating-point inputs, then of its results.
# The update's are inside its two `SgdParameter`s.
PLACES = {
    "augment": ((0, 2, 3), (7,)),
    "im2col": ((1,), (2,)),
    "col2im": ((1,), (2,)),
    "flip": ((0,), (1,)),
    "matmul": ((0, 1), (2,)),
    "sum_parts": ((0,), (1,)),
    "fused_activation": ((1, 2), (3, 5)),
    "fused_activation_backward": ((1, 2, 4), (5,)),
    "image_moments": ((0,), (1,)),
    "group_moments": ((2, 3, 4), (5, 6, 7, 8)),
    "batch_norm_forward": ((2, 3, 4, 5), (6,)),
    "batch_norm_backward_sums": ((1, 2, 3, 4), (5, 6)),
    "batch_norm_backward": ((2, 3, 4, 5, 6, 7, 8), (9,)),
    "update_running_average": ((1,), (2,)),
    "dropout": ((2,), (3,)),
    "concat_halves": ((0, 1), (2,)),
    "take_half": ((0, 2), (3,)),
    "softmax_loss": ((0,), (4, 5, 6)),
    "update": ((4, 5), (4, 5)),
    "flag_overflow": ((0,), (1,)),
}


def inputs_in(argument):
    if isinstance(argument, SgdParameter):
        return [argument.gradient, argument.velocity]
    array = argument.values if isinstance(argument, Patches) else argument
    return [] if array is None or array.dtype.kind in "iu" else [array]


def results_of(name, arguments):
    results = [arguments[place] for place in PLACES[name][1] if arguments[place] is not None]
    if name == "fused_activation":  # the patches form, if there is one
        results = results[-1:]
    arrays = [x.value if isinstance(x, SgdParameter) else x.values if isinstance(x, Patches) else x for x in results]
    return np.concatenate([np.where(x, np.nan, 0) if x.dtype.kind == "i" else x for x in map(np.ravel, arrays)])


def follow_nans(model, ids, precision, specialised):
    """The operations through which a NaN came, and those that lost or spread one."""
    from alexnet_cupy.checks.kernels import ShadowedDevice, exercise

    passed, wrong, random = set(), set(), np.random.default_rng(0)

    class Device(ShadowedDevice):
        is_busy = False

        def run_both(self, name, on_gpu, on_cpu, *arguments):
            if name in PLACES and not self.is_busy:  # an operation may call another
                self.is_busy = True
                for place in PLACES[name][0]:
                    for array in inputs_in(arguments[place]):
                        self.follow(name, on_gpu, on_cpu, arguments, array)
                self.is_busy = False
            on_gpu(*arguments)

        def follow(self, name, on_gpu, on_cpu, arguments, array):
            flat = [x for item in arguments for x in (item if isinstance(item, tuple) else [item])]
            saved = [(x, self.download(x)) for x in (self.whole(x) for x in flat if hasattr(x, "strides"))]
            values = self.download(array := self.whole(array))
            chosen = random.choice(len(values), 3 + len(values) // 500)

            def cpus():
                on_cpu(*(shadows := self.fetch(arguments)))
                return results_of(name, shadows)

            clean = cpus()
            values[chosen] = 1000
            self.upload(values, array)
            depends = cpus() != clean
            values.view(f"u{values.itemsize}")[chosen] = 2 ** (8 * values.itemsize - 1) - 1  # a card's own NaN
            self.upload(values, array)
            allowed = np.isnan(cpus())
            on_gpu(*arguments)
            found = np.isnan(results_of(name, self.fetch(arguments)))

            if (allowed & depends & ~found).any() or (found & ~allowed).any():
                wrong.add(name)
            if found.any():
                passed.add(name)
            for target, before in saved:
                self.upload(before, target)

    with np.errstate(all="ignore"):
        exercise(model, CLASSES, [Device(gpu, precision, specialised, {}) for gpu in ids], 4)
    return passed, wrong


@pytest.mark.parametrize(
    ("model", "precision", "specialised"),
    [
        (TINY, "bf16", True),
        (TINY, "bf16", False),
        (TINY, "fp16", True),
        (ODD, "bf16", True),
        (NORMALISED, "bf16", True),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_through_every_operation(model, precision, specialised, gpus):
    passed, wrong = follow_nans(model, gpus, precision, specialised)
    assert not wrong
    assert set(PLACES) - passed == unused_operations(model, precision) - {"adjust_loss_scale"}
    assert set(ARITHMETIC) - set(PLACES) == {"adjust_loss_scale", "crop"}  # which are given no floats


@pytest.mark.parametrize(
    ("operation", "right", "wrong"),
    [
        ("fused_activation", " || b[i] != b[i]", ""),
        ("fused_activation", "__float_as_uint(b[i]) > __float_as_uint(best[i])", "b[i] > best[i]"),
        (
            "update",
            "w[i] == w[i] ? __float_as_uint(w[i]) : 0x7fc00000",
            "__float_as_uint(w[i]) | (w[i] != w[i]) * 0xffff",
        ),
    ],
)
def test_a_kernel_that_loses_one_is_found(operation, right, wrong, machine, monkeypatch):
    planted = plant(monkeypatch, right, wrong)
    assert follow_nans(TINY, [0, 1], "bf16", specialised=True)[1] == {operation}
    assert planted
