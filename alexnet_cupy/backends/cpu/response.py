"""The bias and the ReLU (section 3.1), then `lrn.py` (3.3) and `pooling.py` (3.4), a few images at a time."""

from collections.abc import Callable

import numpy as np

from alexnet_cupy.backends.cpu.cores import in_cached_pieces
from alexnet_cupy.backends.cpu.lrn import lrn, lrn_backward
from alexnet_cupy.backends.cpu.pooling import average_pool, average_pool_backward, max_pool, max_pool_backward
from alexnet_cupy.backends.cpu.products import col2im, im2col
from alexnet_cupy.backends.cpu.windows import without_groups
from alexnet_cupy.backends.interface import Array, Patches, ResponseRule

# By the output, from which each is quickest to find.
_SLOPES: dict[str, Callable[[Array], Array]] = {
    "relu": lambda a: a > 0,
    "tanh": lambda a: 1 - a * a,
    "sigmoid": lambda a: a * (1 - a),
}


def respond(
    rule: ResponseRule, x: Array, bias: Array | None, y: Array, winners: Array | None, patches: Patches | None
) -> None:
    def respond_to(piece: slice) -> None:
        a = _activate(rule, x[piece], bias)
        if rule.lrn:
            a = lrn(rule.lrn, rule.columns, a)
        if winners is not None:
            y[piece], winners[piece] = max_pool(rule.window, a)
        elif rule.pool:
            y[piece] = average_pool(rule.window, a)
        else:
            y[piece] = a

    in_cached_pieces(respond_to, len(x), x[0].size)
    if patches:
        im2col(patches.layout, y, patches.values)


def respond_backward(
    rule: ResponseRule,
    x: Array,
    bias: Array | None,
    winners: Array | None,
    dy: Array | Patches,
    dx: Array,
    bias_parts: Array | None,
) -> None:
    if isinstance(dy, Patches):
        patches, dy = dy, np.empty_like(x)
        col2im(patches.layout, patches.values, dy)
    images, height, width, channels = x.shape
    ungrouped = without_groups(dx, width)
    bias_gradients = np.empty((images, channels), x.dtype)

    def backward_from(piece: slice) -> None:
        a, gradient = _activate(rule, x[piece], bias), dy[piece]
        if winners is not None:
            gradient = max_pool_backward(rule.window, a, winners[piece], gradient)
        elif rule.pool:
            gradient = average_pool_backward(rule.window, a, gradient)
        if rule.lrn:
            gradient = lrn_backward(rule.lrn, rule.columns, a, gradient)
        if rule.activation != "none":
            gradient = gradient * _SLOPES[rule.activation](a)
        ungrouped[piece] = gradient.reshape(ungrouped[piece].shape)
        bias_gradients[piece] = np.ones(height * width, x.dtype) @ gradient.reshape(len(a), -1, channels)

    in_cached_pieces(backward_from, images, x[0].size)
    if bias_parts is not None:
        bias_parts[0], bias_parts[1:] = bias_gradients.sum(axis=0), 0


def _activate(rule: ResponseRule, x: Array, bias: Array | None) -> Array:
    z = x.copy() if bias is None else x + bias
    if rule.activation == "relu":
        return np.maximum(z, 0, out=z)
    if rule.activation == "sigmoid":
        return 1 / (1 + np.exp(-z))
    return np.tanh(z, out=z) if rule.activation == "tanh" else z
