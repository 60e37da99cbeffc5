"""Dropout (section 4.2), the softmax loss (3.5), the SGD update (5) and loss scaling."""

import math

import numpy as np

from alexnet_cupy.backends.cpu.compiler import compiled, unsigned
from alexnet_cupy.backends.cpu.cores import in_pieces
from alexnet_cupy.backends.interface import Array, DropoutRule, SgdParameter, UpdateRule
from alexnet_cupy.backends.master_weights import join_master, store_master
from alexnet_cupy.backends.philox import Purpose

MAX_LOSS_SCALE = 2.0**24


def dropout(rule: DropoutRule, step: Array, x: Array, y: Array) -> None:
    if not rule.threshold:
        np.multiply(x, rule.gain, out=y)
        return
    in_pieces(lambda piece: _dropout(piece.start, piece.stop, rule, int(step[0]), x, y), len(x), 8 * x[0].size)


@compiled
def _dropout(first: int, last: int, rule: DropoutRule, step: int, x: Array, y: Array) -> None:
    (_, height, width, channels), real = x.shape, x.dtype.type
    for image in range(first, last):
        for i in range(height):
            for j in range(width):
                for c in range(channels):
                    unit = (i * width + j) * rule.all_channels + rule.first_channel + c
                    if c == 0 or unit % 4 == 0:  # four units share a counter
                        counter = (unit // 4, rule.first_image + image, step, rule.layer)
                        words = _philox(rule.seed, Purpose.DROPOUT.value, counter)
                    y[image, i, j, c] = x[image, i, j, c] * real(rule.gain) * real(words[unit % 4] >= rule.threshold)


@compiled
def _philox(key_a: int, key_c: int, counter: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    """Philox4x32-10 for one counter, with the same results as `backends/philox.py`."""
    (a, b, c, d), low = counter, 0xFFFFFFFF
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32 ^ b ^ key_a) & low, second & low, (first >> 32 ^ d ^ key_c) & low, first & low
        key_a, key_c = key_a + 0x9E3779B9, key_c + 0xBB67AE85
    return a, b, c, d


def softmax_loss(
    logits: Array,
    labels: Array,
    count: Array,
    loss_scale: Array,
    probabilities: Array,
    scores: Array,
    gradient: Array | None,
    smoothing: float,
) -> None:
    def score_images(piece: slice) -> None:
        _softmax_loss(logits[piece], labels[piece], float(smoothing), probabilities[piece], scores[piece])
        if gradient is not None:
            gradient[piece] = 0
            scale, real = float(loss_scale[0]) / int(count[1]), gradient[: count[0]][piece]
            _softmax_backward(probabilities[piece], labels[piece], float(smoothing), scale, real)

    in_pieces(score_images, len(logits), 8 * logits.shape[1])


@compiled
def _softmax_loss(logits: Array, labels: Array, smoothing: float, probabilities: Array, scores: Array) -> None:
    classes = probabilities.shape[1]
    for image in range(len(logits)):
        z, p, label = logits[image], probabilities[image], labels[image]
        largest, logit_sum, exp_sum, beaten = z[0], 0.0, 0.0, 0
        for c in range(classes):
            largest, logit_sum = max(largest, z[c]), logit_sum + z[c]
            # The rank comes from counting the classes that the label beats, so a NaN never counts as correct.
            beaten += (z[c] < z[label]) | ((z[c] == z[label]) & (c > label))
        for c in range(classes):
            p[c] = math.exp(z[c] - largest)
            exp_sum += p[c]
        for c in range(classes):
            p[c] /= exp_sum
        loss = math.log(exp_sum) - (z[label] - largest)
        if smoothing:
            loss += smoothing * (z[label] - logit_sum / classes)
        scores[image, 0], scores[image, 1] = loss, classes - 1 - beaten


@compiled
def _softmax_backward(probabilities: Array, labels: Array, smoothing: float, scale: float, gradient: Array) -> None:
    classes = probabilities.shape[1]
    for image in range(len(gradient)):
        for c in range(classes):
            target = (1 - smoothing) * (c == labels[image]) + smoothing / classes
            gradient[image, c] = scale * (probabilities[image, c] - target)


def update(
    rule: UpdateRule, lr: Array, loss_scale: Array, overflow: Array, weight: SgdParameter, bias: SgdParameter
) -> None:
    if any(overflow.tolist()):
        return
    rate, unscale = lr.item(), 1 / loss_scale.item()
    if weight.length:
        _step(weight, rate, rule.momentum, rule.weight_decay, unscale)
    if bias.length:
        _step(bias, rate * rule.bias_rate_factor, rule.momentum, 0, unscale)


def _step(parameter: SgdParameter, *constants: float) -> None:
    (groups, parts, _), master = parameter.gradient.shape, join_master(parameter.value, parameter.remainder)
    arrays = parameter.gradient, parameter.velocity.reshape(groups, -1), master.reshape(groups, -1)
    numbers = np.array(constants, master.dtype)
    in_pieces(lambda piece: _sgd(piece.start, piece.stop, *arrays, numbers), parameter.length, groups * (1 + parts))
    store_master(master, parameter.value, parameter.remainder)


@compiled
def _sgd(first: int, last: int, parts: Array, velocity: Array, weights: Array, numbers: Array) -> None:
    lr, momentum, decay, unscale = numbers
    for group in range(len(parts)):
        v, w = velocity[group, first:last], weights[group, first:last]
        gradient = _sum_parts(first, last, parts[group])
        for i in range(last - first):
            v[i] = momentum * v[i] - lr * (decay * w[i] + unscale * gradient[i])
            w[i] += v[i]


def sum_parts(parts: Array, total: Array) -> None:
    def sum_values(piece: slice) -> None:
        for group in range(len(parts)):
            total[group, 0, piece] = _sum_parts(piece.start, piece.stop, parts[group])

    in_pieces(sum_values, parts.shape[2], len(parts) * parts.shape[1])


@compiled
def _sum_parts(first: int, last: int, parts: Array) -> Array:
    total = parts[0, first:last] if len(parts) == 1 else parts[0, first:last].copy()
    for part in range(1, len(parts)):
        for i in range(last - first):
            total[i] += parts[part, unsigned(first + i)]
    return total


def flag_overflow(gradient: Array, flag: Array) -> None:
    if not np.isfinite(gradient).all():
        flag[0] = 1


def adjust_loss_scale(patience: int, overflow: Array, loss_scale: Array, good_steps: Array) -> None:
    good_steps += 1
    if overflow.any():
        loss_scale[0], good_steps[0] = max(loss_scale[0] / 2, 1), 0
    elif good_steps[0] >= patience:
        loss_scale[0], good_steps[0] = min(loss_scale[0] * 2, MAX_LOSS_SCALE), 0
    overflow[0] = 0
