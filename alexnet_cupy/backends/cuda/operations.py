"""For each operation of the backend interface: its kernel, the constants and the shape of the launch."""

from collections.abc import Sequence
from math import gcd
from typing import Any

from alexnet_cupy.backends.cuda.launcher import THREADS, Constants
from alexnet_cupy.backends.cuda.stream import BareStream
from alexnet_cupy.backends.interface import Array, DropoutRule, ResponseRule, UpdateRule
from alexnet_cupy.backends.lowering import Lowering
from alexnet_cupy.geometry import Window, ceil_div
from alexnet_cupy.philox import Purpose

_ACTIVATIONS = ("none", "relu", "tanh")
_POOLS = (None, "max_pool", "average_pool")


def _pack(*counts: int) -> int:
    """The values that a thread moves at once: eight, which is 16 bytes of 16-bit values, if the counts allow."""
    return gcd(8, *counts)


def _window_constants(window: Window) -> Constants:
    return {
        "SIZE": window.size,
        "STRIDE": window.stride,
        "TOP": window.top,
        "LEFT": window.left,
        "ROWS": window.rows,
        "COLUMNS": window.columns,
    }


def _map_constants(maps: Array) -> Constants:
    return dict(zip(("HEIGHT", "WIDTH", "CHANNELS"), maps.shape[1:], strict=True))


def _lowering_constants(layout: Lowering, maps: Array) -> Constants:
    return {
        "Real": maps.dtype,
        **_map_constants(maps),
        **_window_constants(layout.window),
        "GROUPS": layout.groups,
        "STRIP": layout.strip,
        "RUNS": layout.runs,
        "RUN_STRIPS": layout.run_strips,
        "RUN": layout.run,
        "PACK": _pack(layout.group_channels),
    }


def _response_constants(rule: ResponseRule, x: Array, bias: Array | None) -> dict[str, Any]:
    return {
        "Real": x.dtype,
        **_map_constants(x),
        **_window_constants(rule.window),
        "HAS_BIAS": bias is not None,
        "ACTIVATION": _ACTIVATIONS.index(rule.activation),
        "POOL": _POOLS.index(rule.pool),
        "RADIUS": rule.lrn.n // 2 if rule.lrn else 0,
        "COLUMN_CHANNELS": x.shape[3] // rule.columns,
    }


def _lrn_arguments(rule: ResponseRule) -> tuple[float, float, float]:
    return (rule.lrn.k, rule.lrn.alpha, rule.lrn.beta) if rule.lrn else (1, 0, 0)


class CudaStream(BareStream):
    def _for_each(self, kernel: str, constants: Constants, threads: int, *arguments: Any) -> None:
        """Launch a kernel whose first argument is the number of threads that have work."""
        self.launch(kernel, constants, (ceil_div(threads, THREADS),), (THREADS,), threads, *arguments)

    def augment(
        self,
        pixels: Array,
        views: Array,
        lighting: Array,
        mean: Array,
        scales: Sequence[float],
        count: int,
        images: Array,
    ) -> None:
        pack = _pack(images.shape[1] * 3)
        constants = {"Real": images.dtype, "SIDE": pixels.shape[1], "CROP": images.shape[1], "PACK": pack}
        arguments = (pixels, views, lighting, mean, *scales, count, images)
        self._for_each("augment.cu:augment", constants, images.size // pack, *arguments)

    def convert(self, crops: Array, images: Array) -> None:
        if crops.shape[1:] != images.shape[1:] or len(crops) > len(images):
            raise ValueError(f"a batch of shape {crops.shape} does not fit {images.shape}")
        pack = _pack(images.size // len(images)) if crops.data.ptr % 16 == 0 else 1
        constants = {"Source": crops.dtype, "Real": images.dtype, "PACK": pack}
        self._for_each("convert.cu:convert", constants, images.size // pack, crops, crops.size // pack, images)

    def lower(self, layout: Lowering, maps: Array, lowered: Array) -> None:
        constants = _lowering_constants(layout, maps)
        self._for_each("lowering.cu:lower", constants, lowered.size // 8, len(maps), maps, lowered)

    def fold(self, layout: Lowering, lowered: Array, maps: Array) -> None:
        constants, threads = _lowering_constants(layout, maps), maps.size // _pack(layout.group_channels)
        self._for_each("lowering.cu:fold", constants, threads, len(maps), lowered, maps)

    def flip(self, weights: Array, flipped: Array) -> None:
        _, size, strip, filters = weights.shape
        pack = _pack(filters)
        arguments = (size, strip, filters // pack, weights, flipped)
        self._for_each("flip.cu:flip", {"Real": weights.dtype, "PACK": pack}, weights.size // pack, *arguments)

    def sum_parts(self, parts: Array, total: Array, length: int) -> None:
        groups, count, pitch = parts.shape
        pack = gcd(4, pitch, length)
        lanes = 32 if count > 64 else 1  # many parts mean short rows, which alone would not fill the card
        width = THREADS // lanes
        grid = (ceil_div(length // pack, width), groups)
        constants = {"PACK": pack, "LANES": lanes}
        self.launch("sum_parts.cu:sum_parts", constants, grid, (width, lanes), count, pitch, length, parts, total)

    def respond(self, rule: ResponseRule, x: Array, bias: Array | None, y: Array, winners: Array | None) -> None:
        pack = _pack(x.shape[3] // rule.columns)
        constants = _response_constants(rule, x, bias) | {"PACK": pack}
        arguments = (*_lrn_arguments(rule), x, bias, y, winners)
        self._for_each("respond.cu:respond", constants, y.size // pack, *arguments)

    def respond_backward(
        self,
        rule: ResponseRule,
        x: Array,
        bias: Array | None,
        winners: Array | None,
        dy: Array,
        dx: Array,
        bias_parts: Array | None,
    ) -> None:
        images, height, width, channels = x.shape
        pack = _pack(channels // rule.columns, dx.shape[4])
        packs = min(channels // pack, 64)
        lanes = THREADS // packs
        constants = _response_constants(rule, x, bias) | {
            "Gradient": dx.dtype,
            "PACK": pack,
            "GROUP_CHANNELS": dx.shape[4],
            "MARGIN": (dx.shape[3] - width) // 2,
            "BLOCK_PACKS": packs,
            "LANES": lanes,
        }
        blocks = ceil_div(images * height * width, lanes) if bias_parts is None else len(bias_parts)
        grid = (blocks, ceil_div(channels // pack, packs))
        arguments = (images, *_lrn_arguments(rule), x, bias, winners, dy, dx, bias_parts)
        self.launch("respond_backward.cu:respond_backward", constants, grid, (packs, lanes), *arguments)

    def dropout(self, rule: DropoutRule, step: Array, x: Array, y: Array) -> None:
        _, height, width, channels = x.shape
        pack = _pack(channels)
        constants = {"Real": x.dtype, "PIXELS": height * width, "CHANNELS": channels, "PACK": pack}
        mask = (rule.threshold, rule.seed, Purpose.DROPOUT.value, rule.layer, step)
        place = (rule.first_image, rule.first_channel, rule.all_channels)
        self._for_each("dropout.cu:dropout", constants, x.size // pack, *mask, *place, rule.gain, x, y)

    def join(self, first: Array, second: Array, whole: Array) -> None:
        pack = _pack(first.shape[3])
        constants = {"Real": whole.dtype, "HALF": first.shape[3], "PACK": pack}
        self._for_each("exchange.cu:join", constants, whole.size // pack, first, second, whole)

    def take_half(self, whole: Array, column: int, addend: Array | None, half: Array) -> None:
        pack = _pack(half.shape[3])
        constants = {"Real": whole.dtype, "HALF": half.shape[3], "PACK": pack}
        self._for_each("exchange.cu:take_half", constants, half.size // pack, whole, column, addend, half)

    def softmax_loss(
        self,
        logits: Array,
        labels: Array,
        count: Array,
        loss_scale: Array,
        probabilities: Array,
        scores: Array,
        gradient: Array | None,
    ) -> None:
        images, classes = probabilities.shape
        arguments = (classes, logits.shape[1], logits, labels, count, loss_scale, probabilities, scores, gradient)
        self.launch("softmax.cu:softmax_loss", {}, (images,), (THREADS,), *arguments)

    def update(
        self,
        rule: UpdateRule,
        rate: Array,
        loss_scale: Array,
        overflow: Array,
        gradient: Array,
        velocity: Array,
        weights: Array,
        rounded: Array | None,
    ) -> None:
        pack = _pack(weights.size)
        recipe = (rule.rate_factor, rule.momentum, rule.weight_decay)
        arguments = (*recipe, rate, loss_scale, overflow, gradient, velocity, weights, rounded)
        self._for_each("sgd.cu:update", {"Real": self.device.dtype, "PACK": pack}, weights.size // pack, *arguments)

    def flag_overflow(self, gradient: Array, flag: Array) -> None:
        pack = _pack(gradient.size)
        self._for_each("loss_scale.cu:flag_overflow", {"PACK": pack}, gradient.size // pack, gradient, flag)

    def adjust_loss_scale(self, patience: int, overflow: Array, loss_scale: Array, good_steps: Array) -> None:
        arguments = (patience, overflow, loss_scale, good_steps)
        self.launch("loss_scale.cu:adjust_loss_scale", {"PACK": 8}, (1,), (1,), *arguments)
