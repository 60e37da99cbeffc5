"""Dropout (section 4.2), the softmax loss (3.5), the SGD update (5) and loss scaling."""

import numpy as np

from alexnet_cupy.backends.cpu.cores import in_cached_pieces
from alexnet_cupy.backends.interface import Array, DropoutRule, SgdParameter, UpdateRule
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

    # The rank comes from counting the classes that the label beats, so a NaN never counts as correct.
    label_logit = z[rows, labels, None]
    beaten = (z < label_logit) | ((z == label_logit) & (numbers > labels[:, None]))
    scores[:, 0], scores[:, 1] = -log_probabilities[rows, labels], classes - 1 - beaten.sum(axis=1)
    if smoothing:
        scores[:, 0] += smoothing * (label_logit[:, 0] - z.mean(axis=1))

    if gradient is not None:
        real = int(count[0])
        is_label = (numbers == labels[:real, None]).astype(z.dtype)
        errors = probabilities[:real] - ((1 - smoothing) * is_label + smoothing / classes)
        gradient[...] = 0
        gradient[:real, :classes] = errors * loss_scale[0] / int(count[1])


def update(
    rule: UpdateRule, lr: Array, loss_scale: Array, overflow: Array, weight: SgdParameter, bias: SgdParameter
) -> None:
    if overflow.any():
        return
    unscale = 1 / float(loss_scale[0])
    _step(weight, float(lr[0]), rule.momentum, rule.weight_decay, unscale)
    _step(bias, float(lr[0]) * rule.bias_rate_factor, rule.momentum, 0, unscale)


def _step(parameter: SgdParameter, step_size: float, momentum: float, decay: float, unscale: float) -> None:
    groups, count, _ = parameter.gradient.shape

    def update_values(piece: slice) -> None:
        v, value = (array.reshape(groups, -1)[:, piece] for array in (parameter.velocity, parameter.value))
        remainder = None if parameter.remainder is None else parameter.remainder.reshape(groups, -1)[:, piece]
        parts, w = parameter.gradient[..., piece], join_master(value, remainder)
        v *= momentum
        v -= step_size * (decay * w + unscale * (parts.sum(axis=1) if count > 1 else parts[:, 0]))
        w += v
        store_master(w, value, remainder)

    in_cached_pieces(update_values, parameter.length, 2 * groups)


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
