"""AlexNet (Krizhevsky, Sutskever and Hinton, 2012) in plain NumPy, in the paper's order. Clear before fast.

It imports nothing from the project. Copy it, change a layer or the rule, and run it:

    python reference.py prepared    trains `mini` on a set from `prepare --size 64`, or `alexnet` on one of size 256
    python reference.py --check     compares the backward passes with finite differences

Maps are (image, channel, y, x). A layer is a pair: `f(x)` returns y, and `f_backward(dy, x)` turns dy, the gradient
dLoss/dy, into dLoss/dx and those of any weights. `docs/paper.md` says where the constants differ from the paper's.
"""

import sys
from collections.abc import Callable
from functools import partial
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import h5py
import numpy as np
from numpy.random import Generator, default_rng
from PIL import Image

Array = Any  # of NumPy's
Layer = SimpleNamespace
Net = SimpleNamespace
Weights = dict[str, tuple[Array, Array]]  # w and b, by layer; gradients and momentum take the same form
Pad = tuple[int, int]  # pixels before a map and after it, both ways
einsum = partial(np.einsum, optimize=True)  # as a matrix product


# 2. The dataset
def read_split(folder: Path, split: str) -> tuple[Array, Array]:
    """All its images and labels, in memory. `prepare` has scaled them and cut them square."""
    images, labels = [], []
    for shard in (h5py.File(BytesIO(path.read_bytes())) for path in sorted(folder.glob(f"{split}-?????.h5"))):
        images += [np.array(Image.open(BytesIO(shard["jpegs"][a:b]))) for a, b in pairwise(shard["offsets"][()])]
        labels += list(shard["labels"])
    return np.array(images).transpose(0, 3, 1, 2), np.array(labels)


# 3. The architecture. A convolution is a matrix product, once the patch under each window has been copied out.
def im2col(x: Array, size: int, stride: int, pad: Pad, fill: float = 0) -> Array:
    """(image, y, x, channel, place in the window), for each y and x of the output."""
    padded = np.pad(x, [(0, 0), (0, 0), pad, pad], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]
    return windows.transpose(0, 2, 3, 1, 4, 5).reshape(len(x), *windows.shape[2:4], x.shape[1], size * size)


def col2im(dpatches: Array, x: Array, size: int, stride: int, pad: Pad) -> Array:
    """The backward pass of `im2col`: a pixel's gradient is the sum of its copies'."""
    dpadded, (height, width) = np.pad(np.zeros_like(x), [(0, 0), (0, 0), pad, pad]), dpatches.shape[1:3]
    for place, (top, left) in enumerate(np.ndindex(size, size)):
        dpadded[:, :, top::stride, left::stride][:, :, :height, :width] += dpatches[..., place].transpose(0, 3, 1, 2)
    return dpadded[:, :, pad[0] : pad[0] + x.shape[2], pad[0] : pad[0] + x.shape[3]]


def conv(x: Array, w: Array, b: Array, pad: Pad, stride: int = 1) -> Array:
    """w is (filter, channel, size, size). In the sums, n is the image and p the place in the window."""
    patches, filters = im2col(x, w.shape[-1], stride, pad), w.reshape(*w.shape[:2], -1)
    return einsum("nyxcp,fcp->nfyx", patches, filters) + b[:, None, None]


def conv_backward(dy: Array, x: Array, w: Array, b: Array, pad: Pad, stride: int = 1) -> tuple[Array, Array, Array]:
    patches, filters = im2col(x, w.shape[-1], stride, pad), w.reshape(*w.shape[:2], -1)
    dx = col2im(einsum("nfyx,fcp->nyxcp", dy, filters), x, w.shape[-1], stride, pad)
    return dx, einsum("nfyx,nyxcp->fcp", dy, patches).reshape(w.shape), dy.sum(axis=(0, 2, 3))


# 3.1 ReLU: unlike tanh it never saturates, so a large input still gets its gradient.
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


def relu_backward(dy: Array, x: Array) -> Array:
    return dy * (x > 0)


# 3.2 Two GPUs. Each holds a column: half of a layer's filters, and the maps that they make. In `column_conv` each reads
# only its own maps. conv3 and the dense layers read both columns', so there the GPUs meet (`layers/exchange.py`).
def column_conv(x: Array, w: Array, b: Array, pad: Pad) -> Array:
    columns = zip(np.split(x, 2, axis=1), np.split(w, 2), np.split(b, 2), strict=True)
    return np.concatenate([conv(own_x, own_w, own_b, pad) for own_x, own_w, own_b in columns], axis=1)


def column_conv_backward(dy: Array, x: Array, w: Array, b: Array, pad: Pad) -> tuple[Array, Array, Array]:
    columns = zip(np.split(dy, 2, axis=1), np.split(x, 2, axis=1), np.split(w, 2), np.split(b, 2), strict=True)
    dx, dw, db = zip(*(conv_backward(*own, pad) for own in columns), strict=True)
    return np.concatenate(dx, axis=1), np.concatenate(dw), np.concatenate(db)


# 3.3 Local response normalisation: at each pixel, a strong channel damps its neighbours.
def neighbour_sums(values: Array, n: int) -> Array:
    """For each channel i, the sum over the channels j from i - n/2 to i + n/2 that lie on the same GPU."""
    i, j = np.indices((values.shape[1],) * 2)
    near = (abs(i - j) <= n // 2) & ((i < len(i) // 2) == (j < len(j) // 2))
    return einsum("ij,njyx->niyx", near.astype(values.dtype), values)


def lrn(a: Array, k: float, n: int, alpha: float, beta: float) -> Array:
    s = k + alpha * neighbour_sums(a**2, n)
    return a / s**beta


def lrn_backward(dy: Array, a: Array, k: float, n: int, alpha: float, beta: float) -> Array:
    """With y = a / s^beta, a_i reaches the loss in two ways. It is the numerator of y_i, with the slope 1 / s_i^beta.

    And it is in the s_j of each neighbour j, itself included: ds_j/da_i = 2 alpha a_i, and dy_j/ds_j = -beta y_j / s_j.
    Being neighbours is mutual, so the same `neighbour_sums` adds up those paths.
    """
    s = k + alpha * neighbour_sums(a**2, n)
    y = a / s**beta
    return dy / s**beta - 2 * alpha * beta * a * neighbour_sums(dy * y / s, n)


# 3.4 Overlapping pooling: the windows are larger than the stride between them.
def max_pool(x: Array, size: int = 3, stride: int = 2, pad: Pad = (0, 0)) -> Array:
    return im2col(x, size, stride, pad, fill=-np.inf).max(axis=-1).transpose(0, 3, 1, 2)


def max_pool_backward(dy: Array, x: Array, size: int = 3, stride: int = 2, pad: Pad = (0, 0)) -> Array:
    has_won = im2col(x, size, stride, pad, fill=-np.inf).argmax(axis=-1, keepdims=True) == np.arange(size * size)
    return col2im(has_won * dy.transpose(0, 2, 3, 1)[..., None], x, size, stride, pad)


# 3.5 The dense layers and the objective. Figure 2 follows dropout, which it uses.
def dense(x: Array, w: Array, b: Array) -> Array:
    return x.reshape(len(x), -1) @ w.T + b


def dense_backward(dy: Array, x: Array, w: Array, b: Array) -> tuple[Array, Array, Array]:
    return (dy @ w).reshape(x.shape), dy.T @ x.reshape(len(x), -1), dy.sum(axis=0)


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)  # so that exp cannot overflow
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def softmax_loss(logits: Array, labels: Array) -> float:
    return -float(log_softmax(logits)[np.arange(len(labels)), labels].mean())


def softmax_loss_backward(logits: Array, labels: Array) -> Array:
    return (np.exp(log_softmax(logits)) - (labels[:, None] == np.arange(logits.shape[1]))) / len(labels)


# 4.1 Data augmentation: a random crop, mirrored half the time, in light of another colour.
def augment(image: Array, crop: int, eigenvalues: Array, eigenvectors: Array, random: Generator) -> Array:
    top, left = random.integers(0, image.shape[-1] - crop + 1, 2)
    view = image[:, top : top + crop, left : left + crop][..., :: random.choice([1, -1])]
    lighting = eigenvectors @ (random.normal(0, 0.1, 3) * np.sqrt(eigenvalues))  # the roots are the authors' code's
    return view + lighting[:, None, None].astype(view.dtype)


# 4.2 Dropout. In training `keep` is a random 0 or 1 for each unit; at test time it is their mean, a half.
def dropout(x: Array, keep: Array) -> Array:
    return x * keep


def dropout_backward(dy: Array, x: Array, keep: Array) -> Array:
    return dy * keep


# Figure 2. Each of these makes a layer. One with a name has weights of that shape, which start as `std` and `bias` say.
def pair(forward: Callable[..., Any], backward: Callable[..., Any], name: str = "", *shape: int, **rest: Any) -> Layer:
    std, bias = rest.pop("std", 0.01), rest.pop("bias", 0)
    return Layer(forward=forward, backward=backward, name=name, shape=shape, std=std, bias=bias, options=rest)


CONV, COLUMN_CONV = partial(pair, conv, conv_backward), partial(pair, column_conv, column_conv_backward)
RELU, LRN = partial(pair, relu, relu_backward), partial(pair, lrn, lrn_backward, n=5, beta=0.75)
POOL, DENSE = partial(pair, max_pool, max_pool_backward), partial(pair, dense, dense_backward)
DROPOUT = partial(pair, dropout, dropout_backward)


def alexnet(classes: int) -> Net:
    return Net(crop=224, scale=1, batch_size=128, epochs=90, rate=0.01, milestones=(25, 51, 79), layers=[
        CONV("conv1", 96, 3, 11, 11, pad=(0, 3), stride=4), RELU(), LRN(k=2, alpha=2e-5), POOL(),
        COLUMN_CONV("conv2", 256, 48, 5, 5, pad=(2, 2), bias=1), RELU(), LRN(k=2, alpha=2e-5), POOL(),
        CONV("conv3", 384, 256, 3, 3, pad=(1, 1), std=0.03), RELU(),
        COLUMN_CONV("conv4", 384, 192, 3, 3, pad=(1, 1), std=0.03, bias=1), RELU(),
        COLUMN_CONV("conv5", 256, 192, 3, 3, pad=(1, 1), std=0.03, bias=1), RELU(), POOL(),
        DENSE("fc6", 4096, 256 * 6 * 6, bias=1), RELU(), DROPOUT(),
        DENSE("fc7", 4096, 4096, bias=1), RELU(), DROPOUT(),
        DENSE("fc8", classes, 4096),
    ])  # fmt: skip


def mini(classes: int) -> Net:
    return Net(crop=56, scale=1 / 64, batch_size=64, epochs=20, rate=0.02, milestones=(15, 18), layers=[
        CONV("conv1", 48, 3, 7, 7, pad=(1, 2), stride=2), RELU(), LRN(k=1, alpha=0.01), POOL(),
        COLUMN_CONV("conv2", 96, 24, 5, 5, pad=(2, 2), std="he"), RELU(), LRN(k=1, alpha=0.01), POOL(),
        CONV("conv3", 128, 96, 3, 3, pad=(1, 1), std="he"), RELU(),
        COLUMN_CONV("conv4", 128, 64, 3, 3, pad=(1, 1), std="he"), RELU(),
        COLUMN_CONV("conv5", 96, 64, 3, 3, pad=(1, 1), std="he"), RELU(), POOL(pad=(0, 1)),
        DENSE("fc6", 512, 96 * 3 * 3, std="he"), RELU(), DROPOUT(),
        DENSE("fc7", 512, 512, std="he"), RELU(), DROPOUT(),
        DENSE("fc8", classes, 512),
    ])  # fmt: skip


def forward(net: Net, weights: Weights, crops: Array, random: Generator | None = None) -> tuple[Array, list[Any]]:
    """The logits, and each layer's arguments for its backward pass. Without `random` it is test time."""
    x, tape = crops * net.scale, []
    for layer in net.layers:
        arguments = [x, *weights.get(layer.name, ())]
        if layer.forward is dropout:
            arguments.append(random.random(x.shape) >= 0.5 if random else 0.5)
        tape.append(arguments)
        x = layer.forward(*arguments, **layer.options)
    return x, tape


def backward(net: Net, tape: list[Any], dy: Array) -> Weights:
    gradients = {}
    for layer, arguments in zip(reversed(net.layers), reversed(tape), strict=True):
        dy = layer.backward(dy, *arguments, **layer.options)
        if layer.name:
            dy, gradients[layer.name] = dy[0], dy[1:]
    return gradients


# 5. Details of learning
def initial_weights(net: Net, random: Generator, dtype: type = np.float32) -> Weights:
    weights: Weights = {}
    for layer in (layer for layer in net.layers if layer.name):
        std = np.sqrt(2 / np.prod(layer.shape[1:])) if layer.std == "he" else layer.std  # He et al., 2015
        w = random.normal(0, std, layer.shape).astype(dtype)
        weights[layer.name] = w, np.full(len(w), layer.bias, dtype)
    return weights


def update(weights: Weights, velocity: Weights, gradients: Weights, rate: float) -> None:
    for name, (dw, db) in gradients.items():
        (w, b), (vw, vb) = weights[name], velocity.get(name, (0, 0))
        vw = 0.9 * vw - 0.0005 * rate * w - rate * dw
        vb = 0.9 * vb - 2 * rate * db  # in the authors' code, biases learn twice as fast and do not decay
        weights[name], velocity[name] = (w + vw, b + vb), (vw, vb)


def train_step(net: Net, weights: Weights, velocity: Weights, batch: Any, rate: float, random: Generator) -> float:
    crops, labels = batch
    logits, tape = forward(net, weights, crops, random)
    update(weights, velocity, backward(net, tape, softmax_loss_backward(logits, labels)), rate)
    return softmax_loss(logits, labels)


def train(folder: Path) -> None:
    with h5py.File(BytesIO((folder / "index.h5").read_bytes())) as file:
        classes, mean, values, vectors = (file[name][()] for name in ("classes", "mean", "eigenvalues", "eigenvectors"))
    if len(mean) not in (64, 256):
        sys.exit(f"{folder} holds {len(mean)}-pixel images. Prepare it with --size 64, or 256.")
    net = (mini if len(mean) == 64 else alexnet)(len(classes))
    (images, labels), (held_out, answers) = read_split(folder, "train"), read_split(folder, "val")
    random, mean, size = default_rng(0), mean.transpose(2, 0, 1), min(net.batch_size, len(images))
    weights, velocity = initial_weights(net, random), Weights()
    for epoch in range(1, net.epochs + 1):
        rate, losses = net.rate / 10 ** sum(epoch > milestone for milestone in net.milestones), []
        for rows in random.permutation(len(images))[len(images) % size :].reshape(-1, size):  # whole batches only
            crops = np.array([augment(image - mean, net.crop, values, vectors, random) for image in images[rows]])
            losses.append(train_step(net, weights, velocity, (crops, labels[rows]), rate, random))
        guesses = np.array([predict(net, weights, image - mean).argmax() for image in held_out])
        print(f"epoch {epoch}  loss {np.mean(losses):.3f}  ten-crop error {np.mean(guesses != answers):.1%}")


# 6. Results. At test time the net sees the centre and the four corners, each also mirrored, and takes their mean.
def predict(net: Net, weights: Weights, image: Array) -> Array:
    far = image.shape[-1] - net.crop
    corners = [(far // 2, far // 2), (0, 0), (0, far), (far, 0), (far, far)]
    crops = [image[:, y : y + net.crop, x : x + net.crop][..., ::side] for y, x in corners for side in (1, -1)]
    return np.exp(log_softmax(forward(net, weights, np.array(crops))[0])).mean(axis=0)


def check_gradients(net: Net) -> dict[str, float]:
    """For each layer, how far the backward pass is from the loss's measured slope along a random direction."""
    random, labels, errors = default_rng(0), np.arange(2), {}
    weights, crops = initial_weights(net, random, np.float64), random.normal(0, 64, (2, 3, net.crop, net.crop))
    logits, tape = forward(net, weights, crops, default_rng(1))  # the same seed draws the same dropout
    for name, (dw, db) in backward(net, tape, softmax_loss_backward(logits, labels)).items():
        (w, b), nudge_w, nudge_b = weights[name], random.normal(0, 1e-9, dw.shape), random.normal(0, 1e-9, db.shape)
        nudged = (weights | {name: (w + sign * nudge_w, b + sign * nudge_b)} for sign in (1, -1))
        up, down = (softmax_loss(forward(net, own, crops, default_rng(1))[0], labels) for own in nudged)
        errors[name] = abs((np.vdot(dw, nudge_w) + np.vdot(db, nudge_b)) / ((up - down) / 2) - 1)
    return errors


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        for name, error in check_gradients(mini(classes=10)).items():
            print(f"{name:6} relative error {error:.0e}  {'ok' if error < 1e-4 else 'WRONG'}")
    elif len(sys.argv) == 2 and Path(sys.argv[1], "index.h5").is_file():
        train(Path(sys.argv[1]))
    else:
        sys.exit("Give the folder that `alexnet-cupy prepare --size 64` wrote, or --check.")
