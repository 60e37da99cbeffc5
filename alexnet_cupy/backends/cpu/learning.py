"""Dropout (section 4.2), the loss (3.5) and the update (5)."""

import numpy as np

from alexnet_cupy.backends.cpu.cores import in_cached_pieces
from alexnet_cupy.backends.interface import Array, DropoutRule, Learner, UpdateRule
from alexnet_cupy.backends.master_weights import join_master, store_master
from alexnet_cupy.backends.philox import Purpose, philox
from alexnet_cupy.models.geometry import ceil_div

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
    smoothing: float,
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
    if smoothing:
        scores[:, 0] += smoothing * (own[:, 0] - z.mean(axis=1))

    if gradient is not None:
        real = int(count[0])
        is_label = (numbers == labels[:real, None]).astype(z.dtype)
        errors = probabilities[:real] - ((1 - smoothing) * is_label + smoothing / classes)
        gradient[...] = 0
        gradient[:real, :classes] = errors * loss_scale[0] / int(count[1])


def update(rule: UpdateRule, rate: Array, loss_scale: Array, overflow: Array, weight: Learner, bias: Learner) -> None:
    if overflow.any():
        return
    unscale = 1 / float(loss_scale[0])
    _step(weight, float(rate[0]), rule.momentum, rule.weight_decay, unscale)
    _step(bias, float(rate[0]) * rule.bias_rate_factor, rule.momentum, 0, unscale)


def _step(learner: Learner, step_size: float, momentum: float, decay: float, unscale: float) -> None:
    groups, count, _ = learner.gradient.shape

    def update_values(piece: slice) -> None:
        v, value = (array.reshape(groups, -1)[:, piece] for array in (learner.velocity, learner.value))
        rest = None if learner.rest is None else learner.rest.reshape(groups, -1)[:, piece]
        parts, w = learner.gradient[..., piece], join_master(value, rest)
        v *= momentum
        v -= step_size * (decay * w + unscale * (parts.sum(axis=1) if count > 1 else parts[:, 0]))
        w += v
        store_master(w, value, rest)

    in_cached_pieces(update_values, learner.length, 2 * groups)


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
