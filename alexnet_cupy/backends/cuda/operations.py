"""For each operation of the backend interface: its kernel, the constants and the shape of the launch."""

from collections.abc import Sequence
from math import gcd
from typing import Any

import numpy as np

from alexnet_cupy.backends.cuda import tiling
from alexnet_cupy.backends.cuda.launcher import THREADS, Constants
from alexnet_cupy.backends.cuda.stream import BareStream
from alexnet_cupy.backends.interface import (
    Array,
    BatchNormRule,
    DropoutRule,
    Learner,
    Patches,
    ResponseRule,
    UpdateRule,
)
from alexnet_cupy.backends.patches import PatchLayout
from alexnet_cupy.backends.philox import Purpose
from alexnet_cupy.models.geometry import Shape, Window, ceil_div

BLOCK_PACKS = 8
"""Of a pixel. That is a whole cache line, and narrow enough that a batch has several blocks for each multiprocessor."""

_ACTIVATIONS = ("none", "relu", "tanh", "sigmoid")
_POOLS = (None, "max_pool", "average_pool")
_SUM_LANES = 32
"""The threads that share a sum of many parts. Those are short, and alone would not fill the card."""


def pack_for(*counts: int) -> int:
    """The values that a thread moves at once: eight, which is 16 bytes of 16-bit values, if the counts allow."""
    return gcd(8, *counts)


def map_constants(maps: Array) -> Constants:
    return dict(zip(("HEIGHT", "WIDTH", "CHANNELS"), maps.shape[1:], strict=True))


def dx_constants(dx: Array, width: int) -> Constants:
    """For `grouped.cuh`."""
    return {"Gradient": dx.dtype, "DX_CHANNELS": dx.shape[4], "MARGIN": (dx.shape[3] - width) // 2}


class BatchNormStream(BareStream):
    def image_moments(self, x: Array, moments: Array) -> None:
        self._over_maps("batch_norm.cu:image_moments", x, None, len(x), x, moments)

    def group_moments(
        self,
        rule: BatchNormRule,
        count: Array,
        moments: Array,
        running_mean: Array,
        running_variance: Array,
        mean: Array,
        variance: Array,
        mean_drift: Array,
        variance_drift: Array,
    ) -> None:
        _, images, channels = moments.shape
        pack, sizes = gcd(4, channels), (images, channels, rule.group, rule.pixels)
        arrays = (count, moments, running_mean, running_variance, mean, variance, mean_drift, variance_drift)
        kernel = "batch_statistics.cu:group_moments"
        self._for_each(kernel, {"PACK": pack}, mean.size // pack, *sizes, rule.averaging_rate, *arrays)

    def add_drift(self, overflow: Array, drift: Array, average: Array) -> None:
        pack, arguments = gcd(4, average.size), (len(drift), overflow, drift, average)
        self._for_each("batch_statistics.cu:add_drift", {"PACK": pack}, average.size // pack, *arguments)

    def normalise(
        self, rule: BatchNormRule, count: Array, x: Array, mean: Array, variance: Array, gain: Array, z: Array
    ) -> None:
        self._over_maps("batch_norm.cu:normalise", x, None, rule.group, rule.epsilon, count, x, mean, variance, gain, z)

    def normalise_sums(
        self, rule: BatchNormRule, x: Array, mean: Array, variance: Array, dz: Array, sums: Array, products: Array
    ) -> None:
        arrays = (x, mean, variance, dz, sums, products)
        self._over_maps("batch_norm.cu:normalise_sums", x, None, rule.group, rule.epsilon, *arrays)

    def normalise_backward(
        self,
        rule: BatchNormRule,
        count: Array,
        x: Array,
        mean: Array,
        variance: Array,
        gain: Array,
        dz: Array,
        sums: Array | None,
        products: Array | None,
        dx: Array,
    ) -> None:
        arrays = (count, x, mean, variance, gain, dz, sums, products, dx)
        self._over_maps("batch_norm_backward.cu:normalise_backward", x, dx, len(x), rule.group, rule.epsilon, *arrays)

    def _over_maps(self, kernel: str, x: Array, dx: Array | None, *arguments: Any) -> None:
        """`batch_norm.cuh` says what a block does."""
        images, height, width, channels = x.shape
        pack = pack_for(channels if dx is None else dx.shape[4])
        widest = max(BLOCK_PACKS, THREADS // (height * width))
        packs = max(count for count in range(1, widest + 1) if channels // pack % count == 0)
        lanes = min(THREADS // packs, height * width)
        constants = {"Real": x.dtype, **map_constants(x), "PACK": pack, "BLOCK_PACKS": packs, "LANES": lanes}
        constants |= {} if dx is None else dx_constants(dx, width)
        self.launch(kernel, constants, (images * channels // pack // packs,), (packs, lanes), *arguments)


def _window_constants(window: Window) -> Constants:
    return {
        "SIZE": window.size,
        "STRIDE": window.stride,
        "TOP": window.top,
        "LEFT": window.left,
        "OUT_HEIGHT": window.out_height,
        "OUT_WIDTH": window.out_width,
    }


def _patch_constants(layout: PatchLayout, maps: Array) -> Constants:
    return {
        "Real": maps.dtype,
        **map_constants(maps),
        **_window_constants(layout.window),
        "GROUPS": layout.groups,
        "STRIP": layout.strip,
        "RUNS": layout.runs,
        "RUN_STRIPS": layout.run_strips,
        "RUN": layout.run,
        "PACK": pack_for(layout.group_channels),
    }


def _response_constants(rule: ResponseRule, x: Array, bias: Array | None) -> dict[str, Any]:
    return {
        "Real": x.dtype,
        **map_constants(x),
        **_window_constants(rule.window),
        "HAS_BIAS": bias is not None,
        "ACTIVATION": _ACTIVATIONS.index(rule.activation),
        "POOL": _POOLS.index(rule.pool),
        "RADIUS": rule.lrn.n // 2 if rule.lrn else 0,
        "COLUMN_CHANNELS": x.shape[3] // rule.columns,
    }


def _next_layer_constants(layout: PatchLayout | None) -> Constants:
    """With no layout, `respond` writes plain maps."""
    names = ("NEXT_SIZE", "NEXT_TOP", "NEXT_LEFT", "NEXT_OUT_HEIGHT", "NEXT_CHANNELS", "NEXT_STRIP", "NEXT_RUN")
    if layout is None:
        return dict.fromkeys(names, 1) | {"NEXT_SIZE": 0}
    window = layout.window
    values = (window.size, window.top, window.left, window.out_height, layout.group_channels, layout.strip, layout.run)
    return dict(zip(names, values, strict=True))


def _lrn_arguments(rule: ResponseRule) -> tuple[float, float, float]:
    return (rule.lrn.k, rule.lrn.alpha, rule.lrn.beta) if rule.lrn else (1, 0, 0)


class CudaStream(BatchNormStream):
    uses_fast_forms = True
    """`check` also tries the general kernels, on the same shapes."""

    def augment(
        self,
        pixels: Array,
        views: Array,
        lighting: Array,
        mean: Array,
        scales: Sequence[float],
        count: int,
        images: Array,
        patches: Patches | None = None,
    ) -> None:
        is_cropped, crop = pixels.dtype != np.uint8, images.shape[1]
        if pixels.shape[1:] != (images.shape[1:] if is_cropped else mean.shape) or (is_cropped and len(pixels) < count):
            raise ValueError(f"{count} images cannot be made from pixels of shape {pixels.shape}")
        source = {"Pixel": pixels.dtype, "IS_CROPPED": is_cropped, "SIDE": len(mean), "CROP": crop}
        inputs = (pixels, views, lighting, mean, *scales, count)
        if patches and self.uses_fast_forms and (band := tiling.augment_band(patches.layout, images.itemsize)):
            constants = {**source, **_patch_constants(patches.layout, images), **band}
            grid = (len(images) * ceil_div(patches.layout.window.out_height, constants["BAND"]),)
            self.launch("augment_im2col.cu:augment_im2col", constants, grid, (THREADS,), *inputs, patches.values)
            return
        pack = pack_for(crop * 3)
        constants = {**source, "Real": images.dtype, "PACK": pack}
        self._for_each("augment.cu:augment", constants, images.size // pack, *inputs, images)
        if patches:
            self.im2col(patches.layout, images, patches.values)

    def im2col(self, layout: PatchLayout, maps: Array, patches: Array) -> None:
        constants = _patch_constants(layout, maps)
        self._for_each("im2col.cu:im2col", constants, patches.size // 8, len(maps), maps, patches)

    def col2im(self, layout: PatchLayout, patches: Array, maps: Array) -> None:
        constants, threads = _patch_constants(layout, maps), maps.size // pack_for(layout.group_channels)
        self._for_each("im2col.cu:col2im", constants, threads, len(maps), patches, maps)

    def flip(self, weights: Array, flipped: Array) -> None:
        _, size, strip, filters = weights.shape
        pack = pack_for(filters)
        arguments = (size, strip, filters // pack, weights, flipped)
        self._for_each("flip.cu:flip", {"Real": weights.dtype, "PACK": pack}, weights.size // pack, *arguments)

    def sum_parts(self, parts: Array, total: Array) -> None:
        groups, count, pitch = parts.shape
        pack, lanes = gcd(16 // parts.itemsize, pitch), _SUM_LANES if count > 64 else 1
        width = THREADS // lanes
        grid = (ceil_div(pitch // pack, width), groups)
        constants = {"Part": parts.dtype, "PACK": pack, "LANES": lanes}
        self.launch("sum_parts.cu:sum_parts", constants, grid, (width, lanes), count, pitch, parts, total)

    def respond(
        self, rule: ResponseRule, x: Array, bias: Array | None, y: Array, winners: Array | None, patches: Patches | None
    ) -> None:
        may_fuse = patches and self.uses_fast_forms and tiling.response_writes_patches(patches.layout)
        fused = patches if may_fuse else None
        images, height, width, channels = y.shape
        pack = pack_for(channels // rule.columns, fused.layout.group_channels if fused else channels)
        constants = _response_constants(rule, x, bias) | {"PACK": pack}
        constants |= _next_layer_constants(fused.layout if fused else None)
        arguments = (images, *_lrn_arguments(rule), x, bias, fused.values if fused else y, winners)
        if self.uses_fast_forms and (tile := tiling.response_tile(rule, Shape(*x.shape[1:]), pack)):
            tiles = images * ceil_div(height, tile["WINDOWS_DOWN"]) * ceil_div(width, tile["WINDOWS_ACROSS"])
            grid, block = (tiles * channels // pack // tile["BLOCK_PACKS"],), (tile["BLOCK_PACKS"], tile["LANES"])
            self.launch("respond_tile.cu:respond_tile", constants | tile, grid, block, *arguments)
        else:
            self._for_each("respond.cu:respond", constants, y.size // pack, *arguments)
        if patches and not fused:
            self.im2col(patches.layout, y, patches.values)

    def respond_backward(
        self,
        rule: ResponseRule,
        x: Array,
        bias: Array | None,
        winners: Array | None,
        dy: Array | Patches,
        dx: Array,
        bias_parts: Array | None,
    ) -> None:
        images, height, width, channels = x.shape
        pack = pack_for(
            channels // rule.columns, dx.shape[4], dy.layout.group_channels if isinstance(dy, Patches) else 0
        )
        packs = min(channels // pack, 64)
        lanes = THREADS // packs
        constants = _response_constants(rule, x, bias) | {
            **dx_constants(dx, width),
            "BIAS_LEARNS": bias_parts is not None,
            "PACK": pack,
            "BLOCK_PACKS": packs,
            "LANES": lanes,
        }
        blocks = ceil_div(images * height * width, lanes) if bias_parts is None else len(bias_parts)
        grid, block = (blocks, ceil_div(channels // pack, packs)), (packs, lanes)
        if isinstance(dy, Patches):
            constants |= {**_patch_constants(dy.layout, x), "PACK": pack}
            kernel = "col2im_respond_backward.cu:col2im_respond_backward"
            self.launch(kernel, constants, grid, block, images, x, bias, dy.values, dx, bias_parts)
            return
        arguments = (images, *_lrn_arguments(rule), x, bias, winners, dy, dx, bias_parts)
        if self.uses_fast_forms and (quads := tiling.backward_quads(rule, channels, pack)):
            kernel = "respond_backward_quad.cu:respond_backward_quad"
            self.launch(kernel, constants | quads, (blocks,), (THREADS,), *arguments)
        else:
            self.launch("respond_backward.cu:respond_backward", constants, grid, block, *arguments)

    def dropout(self, rule: DropoutRule, step: Array, x: Array, y: Array) -> None:
        _, height, width, channels = x.shape
        pack = pack_for(channels)
        constants = {"Real": x.dtype, "PIXELS": height * width, "CHANNELS": channels, "PACK": pack}
        mask = (rule.threshold, rule.seed, Purpose.DROPOUT.value, rule.layer, step)
        place = (rule.first_image, rule.first_channel, rule.all_channels)
        self._for_each("dropout.cu:dropout", constants, x.size // pack, *mask, *place, rule.gain, x, y)

    def join(self, first: Array, second: Array, whole: Array) -> None:
        pack = pack_for(first.shape[3])
        constants = {"Real": whole.dtype, "HALF": first.shape[3], "PACK": pack}
        self._for_each("exchange.cu:join", constants, whole.size // pack, first, second, whole)

    def take_half(self, whole: Array, column: int, addend: Array | None, half: Array) -> None:
        pack = pack_for(half.shape[3])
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
        smoothing: float,
    ) -> None:
        images, classes = probabilities.shape
        arrays = (logits, labels, count, loss_scale, probabilities, scores, gradient)
        self.launch("softmax.cu:softmax_loss", {}, (images,), (THREADS,), classes, logits.shape[1], smoothing, *arrays)

    def update(
        self, rule: UpdateRule, rate: Array, loss_scale: Array, overflow: Array, weight: Learner, bias: Learner
    ) -> None:
        groups, parts, pitch = weight.gradient.shape
        pack, bias_pack, width = pack_for(pitch, weight.length), gcd(4, bias.length), THREADS // _SUM_LANES
        constants = {
            "Real": weight.value.dtype,
            "Rest": weight.value.dtype if weight.rest is None else weight.rest.dtype,
            "Part": weight.gradient.dtype,
            "PACK": pack,
            "BIAS_PACK": bias_pack,
            "LANES": _SUM_LANES,
        }
        bias_blocks = ceil_div(bias.length // bias_pack, width)
        grid = (bias_blocks + ceil_div(weight.length // pack, THREADS), groups)
        controls = (rule.momentum, rule.weight_decay, rule.bias_rate_factor, rate, loss_scale, overflow)
        weights = (parts, pitch, weight.length, weight.gradient, weight.velocity, weight.value, weight.rest)
        biases = (bias_blocks, bias.gradient.shape[1], bias.length, bias.gradient, bias.velocity, bias.value)
        self.launch("sgd.cu:update", constants, grid, (width, _SUM_LANES), *controls, *weights, *biases)

    def flag_overflow(self, gradient: Array, flag: Array) -> None:
        pack = pack_for(gradient.size)
        constants = {"Part": gradient.dtype, "PACK": pack}
        self._for_each("loss_scale.cu:flag_overflow", constants, gradient.size // pack, gradient, flag)

    def adjust_loss_scale(self, patience: int, overflow: Array, loss_scale: Array, good_steps: Array) -> None:
        arguments = (patience, overflow, loss_scale, good_steps)
        self.launch("loss_scale.cu:adjust_loss_scale", {"Part": self.device.dtype, "PACK": 8}, (1,), (1,), *arguments)
