"""Dropout (section 4.2), the loss (3.5) and the update (5)."""

import numpy as np

from alexnet_cupy.backends.cpu.cores import in_cached_pieces
from alexnet_cupy.backends.interface import Array, DropoutRule, UpdateRule
from alexnet_cupy.geometry import ceil_div
from alexnet_cupy.philox import Purpose, philox

MAX_LOSS_SCALE = 2.0**24


def dropout(rule: DropoutRule, step: Array, x: Array, y: Array) -> None:
    y[...] = x * rule.gain
    if rule.threshold:
        images, height, width, channels = x.shape
        units = height * width * rule.all_channels
        quads, positions = np.arange(ceil_div(units, 4)), rule.first_image + np.arange(images)[:, None]
        words = philox((rule.seed, Purpose.DROPOUT), quads, positions, step[0], rule.layer)
        words = words.reshape(images, -1)[:, :units].reshape(images, height, width, -1)
        y *= words[..., rule.first_channel : rule.first_channel + channels] >= rule.threshold


@np.errstate(all="ignore")
def softmax_loss(
    logits: Array,
    labels: Array,
    count: Array,
    loss_scale: Array,
    probabilities: Array,
    scores: Array,
    gradient: Array | None,
) -> None:
    images, classes = probabilities.shape
    z, rows, numbers = logits[:, :classes], np.arange(images), np.arange(classes)
    shifted = z - z.max(axis=1, keepdims=True)
    log_probabilities = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    probabilities[...] = np.exp(log_probabilities)

    # Counted from what the label beats, so that a NaN is never a right answer.
    own = z[rows, labels, None]
    beaten = (z < own) | ((z == own) & (numbers > labels[:, None]))
    scores[:, 0], scores[:, 1] = -log_probabilities[rows, labels], classes - 1 - beaten.sum(axis=1)

    if gradient is not None:
        real = int(count[0])
        errors = probabilities[:real] - (numbers == labels[:real, None])
        gradient[...] = 0
        gradient[:real, :classes] = errors * loss_scale[0] / int(count[1])


def update(
    rule: UpdateRule,
    rate: Array,
    loss_scale: Array,
    overflow: Array,
    gradient: Array,
    velocity: Array,
    weights: Array,
    rounded: Array | None,
) -> None:
    if overflow.any():
        return
    gradient, velocity, weights = gradient.reshape(-1), velocity.reshape(-1), weights.reshape(-1)
    step_size, unscale = float(rate[0]) * rule.rate_factor, 1 / float(loss_scale[0])

    def update_values(piece: slice) -> None:
        v, w = velocity[piece], weights[piece]
        v *= rule.momentum
        v -= step_size * (rule.weight_decay * w + unscale * gradient[piece])
        w += v
        if rounded is not None:
            rounded.reshape(-1)[piece] = w

    in_cached_pieces(update_values, weights.size, 2)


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
