"""The backend interface on a GPU. Each operation chooses its kernel, the kernel's constants and the launch's shape."""

from collections.abc import Sequence
from math import gcd
from typing import Any

from alexnet_cupy.backends.cuda import tiling
from alexnet_cupy.backends.cuda.launcher import THREADS, Constants
from alexnet_cupy.backends.cuda.stream import BaseCudaStream
from alexnet_cupy.backends.interface import (
    ActivationRule,
    Array,
    BatchNormRule,
    DropoutRule,
    Patches,
    SgdParameter,
    UpdateRule,
)
from alexnet_cupy.backends.patches import PatchLayout
from alexnet_cupy.backends.philox import Purpose
from alexnet_cupy.models.geometry import Shape, Window, ceil_div

_BATCH_NORM_PACKS = 8
"""The packs of a pixel that one block takes: a whole cache line, yet few enough to give the GPU many blocks."""
_SUM_LANES = 32
"""The threads that share a sum of many short parts. One thread for each sum would not fill the GPU."""
_ACTIVATIONS = ("none", "relu", "tanh", "sigmoid")
_POOLS = (None, "max_pool", "average_pool")


class CudaStream(BaseCudaStream):
    uses_specialised_kernels = True
    """`check` turns this off to test the general kernels on the same shapes."""

    def crop(self, photos: Array, windows: Array, crops: Array) -> None:
        pack = gcd(16, crops.shape[1] * 3)
        constants = {"SIDE": photos.shape[1], "CROP": crops.shape[1], "PACK": pack}
        self._for_each("crop.cu:crop", constants, crops.size // pack, photos, windows, crops)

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
        is_cropped, crop = pixels.shape[1:] == images.shape[1:], images.shape[1]
        if not is_cropped and pixels.shape[1:] != mean.shape:
            raise ValueError(f"images of shape {images.shape} cannot be made from pixels of shape {pixels.shape}")
        source = {"Pixel": pixels.dtype, "IS_CROPPED": is_cropped, "SIDE": len(mean), "CROP": crop}
        inputs = (pixels, views, lighting, mean, *scales, count)
        if patches and self.uses_specialised_kernels and (band := tiling.augment_band(patches.layout, images.itemsize)):
            constants = {**source, **_patch_constants(patches.layout, images), **band}
            grid = (len(images) * ceil_div(patches.layout.window.out_height, constants["BAND"]),)
            self.launch("augment_im2col.cu:augment_im2col", constants, grid, (THREADS,), *inputs, patches.values)
            return
        pack = _pack_for(crop * 3)
        constants = {**source, "Real": images.dtype, "PACK": pack}
        self._for_each("augment.cu:augment", constants, images.size // pack, *inputs, images)
        if patches:
            self.im2col(patches.layout, images, patches.values)

    def im2col(self, layout: PatchLayout, maps: Array, patches: Array) -> None:
        constants = _patch_constants(layout, maps)
        self._for_each("im2col.cu:im2col", constants, patches.size // 8, len(maps), maps, patches)

    def col2im(self, layout: PatchLayout, patches: Array, maps: Array) -> None:
        constants, threads = _patch_constants(layout, maps), maps.size // _pack_for(layout.group_channels)
        self._for_each("im2col.cu:col2im", constants, threads, len(maps), patches, maps)

    def flip(self, weights: Array, flipped: Array) -> None:
        _, size, strip, filters = weights.shape
        pack = _pack_for(filters)
        arguments = (size, strip, filters // pack, weights, flipped)
        self._for_each("flip.cu:flip", {"Real": weights.dtype, "PACK": pack}, weights.size // pack, *arguments)

    def sum_parts(self, parts: Array, total: Array) -> None:
        groups, count, pitch = parts.shape
        pack, lanes = gcd(16 // parts.itemsize, pitch), _SUM_LANES if count > 64 else 1
        width = THREADS // lanes
        grid = (ceil_div(pitch // pack, width), groups)
        constants = {"Part": parts.dtype, "PACK": pack, "LANES": lanes}
        self.launch("sum_parts.cu:sum_parts", constants, grid, (width, lanes), count, pitch, parts, total)

    def fused_activation(
        self,
        rule: ActivationRule,
        x: Array,
        bias: Array | None,
        y: Array,
        argmax: Array | None,
        patches: Patches | None,
    ) -> None:
        may_fuse = patches and self.uses_specialised_kernels and tiling.activation_writes_patches(patches.layout)
        fused = patches if may_fuse else None
        images, height, width, channels = y.shape
        pack = _pack_for(channels // rule.columns, fused.layout.group_channels if fused else channels)
        constants = _activation_constants(rule, x, bias) | {"PACK": pack}
        constants |= _next_layer_constants(fused.layout if fused else None)
        arguments = (images, *_lrn_arguments(rule), x, bias, fused.values if fused else y, argmax)
        if self.uses_specialised_kernels and (tile := tiling.activation_tile(rule, Shape(*x.shape[1:]), pack)):
            tiles = images * ceil_div(height, tile["WINDOWS_DOWN"]) * ceil_div(width, tile["WINDOWS_ACROSS"])
            grid, block = (tiles * channels // pack // tile["BLOCK_PACKS"],), (tile["BLOCK_PACKS"], tile["LANES"])
            self.launch("fused_activation_tiled.cu:fused_activation_tiled", constants | tile, grid, block, *arguments)
        else:
            self._for_each("fused_activation.cu:fused_activation", constants, y.size // pack, *arguments)
        if patches and not fused:
            self.im2col(patches.layout, y, patches.values)

    def fused_activation_backward(
        self,
        rule: ActivationRule,
        x: Array,
        bias: Array | None,
        argmax: Array | None,
        dy: Array | Patches,
        dx: Array,
        bias_parts: Array | None,
    ) -> None:
        images, height, width, channels = x.shape
        pack = _pack_for(
            channels // rule.columns, dx.shape[4], dy.layout.group_channels if isinstance(dy, Patches) else 0
        )
        packs = min(channels // pack, 64)
        lanes = THREADS // packs
        constants = _activation_constants(rule, x, bias) | {
            **_dx_constants(dx, width),
            "BIAS_LEARNS": bias_parts is not None,
            "PACK": pack,
            "BLOCK_PACKS": packs,
            "LANES": lanes,
        }
        blocks = ceil_div(images * height * width, lanes) if bias_parts is None else len(bias_parts)
        grid, block = (blocks, ceil_div(channels // pack, packs)), (packs, lanes)
        if isinstance(dy, Patches):
            constants |= {**_patch_constants(dy.layout, x), "PACK": pack}
            kernel = "col2im_activation_backward.cu:col2im_activation_backward"
            self.launch(kernel, constants, grid, block, images, x, bias, dy.values, dx, bias_parts)
            return
        arguments = (images, *_lrn_arguments(rule), x, bias, argmax, dy, dx, bias_parts)
        if self.uses_specialised_kernels and (quads := tiling.backward_quads(rule, channels, pack)):
            kernel = "fused_activation_backward_quad.cu:fused_activation_backward_quad"
            self.launch(kernel, constants | quads, (blocks,), (THREADS,), *arguments)
        else:
            self.launch("fused_activation_backward.cu:fused_activation_backward", constants, grid, block, *arguments)

    def image_moments(self, x: Array, moments: Array) -> None:
        self._over_maps("batch_norm.cu:image_moments", x, None, len(x), x, moments)

    def group_moments(self, rule: BatchNormRule, count: Array, moments: Array, *statistics: Array) -> None:
        _, images, channels = moments.shape
        pack = gcd(4, channels)
        threads = ceil_div(images, rule.group) * channels // pack
        arguments = (images, channels, rule.group, rule.pixels, rule.averaging_rate, count, moments, *statistics)
        self._for_each("batch_statistics.cu:group_moments", {"PACK": pack}, threads, *arguments)

    def update_running_average(self, overflow: Array, delta: Array, average: Array) -> None:
        pack, arguments = gcd(4, average.size), (len(delta), overflow, delta, average)
        self._for_each("batch_statistics.cu:update_running_average", {"PACK": pack}, average.size // pack, *arguments)

    def batch_norm_forward(self, rule: BatchNormRule, count: Array, x: Array, *arrays: Array) -> None:
        self._over_maps("batch_norm.cu:batch_norm_forward", x, None, rule.group, rule.epsilon, count, x, *arrays)

    def batch_norm_backward_sums(self, rule: BatchNormRule, x: Array, *arrays: Array) -> None:
        self._over_maps("batch_norm.cu:batch_norm_backward_sums", x, None, rule.group, rule.epsilon, x, *arrays)

    def batch_norm_backward(self, rule: BatchNormRule, count: Array, x: Array, *arrays: Array) -> None:
        dx, arguments = arrays[-1], (len(x), rule.group, rule.epsilon, count, x, *arrays)
        self._over_maps("batch_norm_backward.cu:batch_norm_backward", x, dx, *arguments)

    def _over_maps(self, kernel: str, x: Array, dx: Array | None, *arguments: Any) -> None:
        """Launches a batch normalisation kernel. `batch_norm.cuh` describes the work of one block."""
        images, height, width, channels = x.shape
        pack = _pack_for(channels if dx is None else dx.shape[4])
        widest = max(_BATCH_NORM_PACKS, THREADS // (height * width))
        packs = max(count for count in range(1, widest + 1) if channels // pack % count == 0)
        lanes = min(THREADS // packs, height * width)
        constants = _map_constants(x) | {"PACK": pack, "BLOCK_PACKS": packs, "LANES": lanes}
        constants |= {} if dx is None else _dx_constants(dx, width)
        self.launch(kernel, constants, (images * channels // pack // packs,), (packs, lanes), *arguments)

    def dropout(self, rule: DropoutRule, step: Array, x: Array, y: Array) -> None:
        _, height, width, channels = x.shape
        pack = _pack_for(channels)
        constants = {"Real": x.dtype, "PIXELS": height * width, "CHANNELS": channels, "PACK": pack}
        mask = (rule.threshold, rule.seed, Purpose.DROPOUT.value, rule.layer, step)
        place = (rule.first_image, rule.first_channel, rule.all_channels)
        self._for_each("dropout.cu:dropout", constants, x.size // pack, *mask, *place, rule.gain, x, y)

    def concat_halves(self, first: Array, second: Array, whole: Array) -> None:
        pack = _pack_for(first.shape[3])
        constants = {"Real": whole.dtype, "HALF": first.shape[3], "PACK": pack}
        self._for_each("exchange.cu:concat_halves", constants, whole.size // pack, first, second, whole)

    def take_half(self, whole: Array, column: int, addend: Array | None, half: Array) -> None:
        pack = _pack_for(half.shape[3])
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
        self, rule: UpdateRule, lr: Array, loss_scale: Array, overflow: Array, weight: SgdParameter, bias: SgdParameter
    ) -> None:
        groups, parts, pitch = weight.gradient.shape
        pack, bias_pack, width = _pack_for(pitch, weight.length), gcd(4, bias.length), THREADS // _SUM_LANES
        constants = {
            "Real": weight.value.dtype,
            "Remainder": weight.value.dtype if weight.remainder is None else weight.remainder.dtype,
            "Part": weight.gradient.dtype,
            "PACK": pack,
            "BIAS_PACK": bias_pack,
            "LANES": _SUM_LANES,
        }
        bias_blocks = ceil_div(bias.length // bias_pack, width)
        grid = (bias_blocks + ceil_div(weight.length // pack, THREADS), groups)
        settings = (rule.momentum, rule.weight_decay, rule.bias_rate_factor, lr, loss_scale, overflow)
        weights = (parts, pitch, weight.length, weight.gradient, weight.velocity, weight.value, weight.remainder)
        biases = (bias_blocks, bias.gradient.shape[1], bias.length, bias.gradient, bias.velocity, bias.value)
        self.launch("sgd.cu:update", constants, grid, (width, _SUM_LANES), *settings, *weights, *biases)

    def flag_overflow(self, gradient: Array, flag: Array) -> None:
        pack = _pack_for(gradient.size)
        constants = {"Part": gradient.dtype, "PACK": pack}
        self._for_each("loss_scale.cu:flag_overflow", constants, gradient.size // pack, gradient, flag)

    def adjust_loss_scale(self, patience: int, overflow: Array, loss_scale: Array, good_steps: Array) -> None:
        arguments = (patience, overflow, loss_scale, good_steps)
        self.launch("loss_scale.cu:adjust_loss_scale", {"Part": self.device.dtype, "PACK": 8}, (1,), (1,), *arguments)


def _pack_for(*counts: int) -> int:
    """Returns how many values a thread moves at once: eight (16 bytes of 16-bit values) if that divides the counts."""
    return gcd(8, *counts)


def _map_constants(maps: Array) -> dict[str, Any]:
    _, height, width, channels = maps.shape
    return {"Real": maps.dtype, "HEIGHT": height, "WIDTH": width, "CHANNELS": channels}


def _window_constants(window: Window) -> dict[str, Any]:
    placement = {"SIZE": window.size, "STRIDE": window.stride, "TOP": window.top, "LEFT": window.left}
    return placement | {"OUT_HEIGHT": window.out_height, "OUT_WIDTH": window.out_width}


def _dx_constants(dx: Array, width: int) -> Constants:
    """Returns the constants of `grouped_gradient.cuh`."""
    return {"Gradient": dx.dtype, "DX_CHANNELS": dx.shape[4], "MARGIN": (dx.shape[3] - width) // 2}


def _patch_constants(layout: PatchLayout, maps: Array) -> Constants:
    strips = {"GROUPS": layout.groups, "STRIP": layout.strip, "PACK": _pack_for(layout.group_channels)}
    runs = {"RUNS": layout.runs, "RUN_STRIPS": layout.run_strips, "RUN": layout.run}
    return _map_constants(maps) | _window_constants(layout.window) | strips | runs


def _activation_constants(rule: ActivationRule, x: Array, bias: Array | None) -> dict[str, Any]:
    return {
        **_map_constants(x),
        **_window_constants(rule.window),
        "HAS_BIAS": bias is not None,
        "ACTIVATION": _ACTIVATIONS.index(rule.activation),
        "POOL": _POOLS.index(rule.pool),
        "RADIUS": rule.lrn.n // 2 if rule.lrn else 0,
        "COLUMN_CHANNELS": x.shape[3] // rule.columns,
    }


def _next_layer_constants(layout: PatchLayout | None) -> Constants:
    """Describes the patches that `fused_activation` writes. With no layout, it writes plain feature maps."""
    names = ("NEXT_SIZE", "NEXT_TOP", "NEXT_LEFT", "NEXT_OUT_HEIGHT", "NEXT_CHANNELS", "NEXT_STRIP", "NEXT_RUN")
    if layout is None:
        return dict.fromkeys(names, 1) | {"NEXT_SIZE": 0}
    window = layout.window
    values = (window.size, window.top, window.left, window.out_height, layout.group_channels, layout.strip, layout.run)
    return dict(zip(names, values, strict=True))


def _lrn_arguments(rule: ActivationRule) -> tuple[float, float, float]:
    return (rule.lrn.k, rule.lrn.alpha, rule.lrn.beta) if rule.lrn else (1, 0, 0)
