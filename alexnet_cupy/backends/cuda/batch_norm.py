"""The launches of batch normalisation's kernels."""

from math import gcd
from typing import Any

from alexnet_cupy.backends.cuda.constants import dx_constants, map_constants, pack_for
from alexnet_cupy.backends.cuda.launcher import THREADS
from alexnet_cupy.backends.cuda.stream import BareStream
from alexnet_cupy.backends.interface import Array, BatchNormRule

BLOCK_PACKS = 8
"""Of a pixel. That is a whole cache line, and narrow enough that a batch has several blocks for each multiprocessor."""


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
