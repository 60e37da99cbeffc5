"""An independent model in PyTorch, in float64, with autograd for the backward pass.

It shares nothing with the product but the parsed model file and the Philox function, which has a test against
published vectors.
"""

import numpy as np
import torch
from torch.nn import functional as F

from alexnet_cupy.backends.philox import Purpose, philox
from alexnet_cupy.batch import Augmentations, PixelBatch
from tests.nets import mapped

ACTIVATIONS = {"relu": F.relu, "tanh": torch.tanh, "sigmoid": torch.sigmoid, "none": lambda x: x}


class Reference:
    def __init__(self, model, weights, mean, seed=0):
        self.model, self.mean, self.seed = model, mean, seed
        self.weights = mapped(lambda array: torch.tensor(array, dtype=torch.float64, requires_grad=True), weights)
        self.averages = {
            name: {part: arrays.pop(part).detach() for part in ("mean", "variance")}
            for name, arrays in self.weights.items()
            if "gain" in arrays
        }
        self.velocity = mapped(torch.zeros_like, self.weights)

    def inputs(self, batch):
        crop, views, crops = self.model.input.crop, batch.views, []
        for image, top, left, mirror, shift in zip(
            batch.pixels, views.top, views.left, views.mirror, views.lighting, strict=True
        ):
            region = (image - self.mean.astype(np.float64))[top : top + crop, left : left + crop]
            crops.append(((np.fliplr(region) if mirror else region) + shift) * self.model.input.scale)
        self.crops = torch.tensor(np.array(crops), requires_grad=True)
        return self.crops.permute(0, 3, 1, 2)

    def logits(self, batch, step=None, full_batch=None):
        """With a step, as in training."""
        x, columns, dropouts = self.inputs(batch), self.model.columns, 0
        self.outputs = []
        for layer in self.model.layers:
            if layer.type in ("conv", "local"):
                groups = columns if layer.reads == "own" else 1
                product = F.conv2d if layer.type == "conv" else _locally_connected
                x = product(_pad(x, layer, 0), **self.weights[layer.name], stride=layer.stride, groups=groups)
            elif layer.type == "dense":
                self.last_dense_input = x.flatten(1)
                x = F.linear(x.flatten(1), **self.weights[layer.name])[..., None, None]
            elif layer.type == "lrn":
                constants = (layer.n, layer.alpha * layer.n, layer.beta, layer.k)
                halves = x.chunk(columns if layer.reads == "own" else 1, 1)
                x = torch.cat([F.local_response_norm(half, *constants) for half in halves], 1)
            elif layer.type == "batch_norm":
                x = self._batch_norm(x, layer, step is not None, full_batch or len(x))
            elif layer.type == "max_pool":
                x = F.max_pool2d(_pad(x, layer, -np.inf), layer.kernel, layer.stride)
            elif layer.type == "average_pool":
                sums, sizes = (F.avg_pool2d(_pad(t, layer, 0), layer.kernel, layer.stride) for t in (x, x * 0 + 1))
                x = sums / sizes.detach()
            else:
                x, dropouts = self._dropout(x, layer, step, dropouts), dropouts + 1
            x = ACTIVATIONS[getattr(layer, "activation", "none")](x)
            self.outputs.append(x)
        return x.flatten(1)

    def probabilities(self, squares, places):
        """The mean over crops, each a (top, left, mirror)."""
        outputs = []
        for place in places:
            views = Augmentations(*(np.full(len(squares), value) for value in place), np.zeros((len(squares), 3)))
            outputs.append(self.logits(PixelBatch(None, views, squares)).softmax(1).detach().numpy())
        return np.mean(outputs, axis=0)

    def _batch_norm(self, x, layer, training, full_batch):
        (gain, bias), averages = self.weights[layer.name].values(), list(self.averages[layer.name].values())
        if not training:
            return F.batch_norm(x, *averages, gain, bias, eps=layer.epsilon)
        outputs, before = [], [average.clone() for average in averages]
        for group in x.split(self.model.training.batch_norm_group):
            moved, momentum = [average.clone() for average in before], layer.averaging_rate * len(group) / full_batch
            if group[:, 0].numel() == 1:  # which PyTorch refuses
                outputs.append(0 * group + bias[:, None, None])
                moved[0].lerp_(group.detach().flatten(), momentum)
            else:
                outputs.append(F.batch_norm(group, *moved, gain, bias, True, momentum, layer.epsilon))
            for average, new, old in zip(averages, moved, before, strict=True):
                average += new - old
        return torch.cat(outputs)

    def _dropout(self, x, layer, step, number):
        kept = 1 - layer.probability
        if step is None:
            return x * kept if layer.rescale == "test" else x
        images, channels, height, width = x.shape
        unit = np.arange(height * width * channels)
        words = philox((self.seed, Purpose.DROPOUT), unit // 4, np.arange(images)[:, None], step, number)
        keep = words[:, unit, unit % 4].reshape(images, height, width, channels) / 2**32 >= layer.probability
        return x * torch.tensor(keep).permute(0, 3, 1, 2) / (1 if layer.rescale == "test" else kept)

    def train(self, batch, step, lr, full_batch=None):
        """One step. Returns the mean loss and the gradients."""
        recipe = self.model.training
        logits, labels = self.logits(batch, step, full_batch), torch.tensor(batch.labels, dtype=torch.int64)
        loss = F.cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing)
        (loss * len(batch.labels) / (full_batch or len(batch.labels))).backward()
        gradients = mapped(lambda tensor: tensor.grad.numpy(), self.weights)
        with torch.no_grad():
            for layer in self.model.layers:
                if name := getattr(layer, "name", None):
                    for kind, w in self.weights[name].items():
                        v = self.velocity[name][kind].mul_(recipe.momentum)
                        if kind == "weight":
                            decay = recipe.weight_decay if layer.weight_decay is None else layer.weight_decay
                            w += v.sub_(w, alpha=lr * decay).sub_(w.grad, alpha=lr)
                        else:
                            w += v.sub_(w.grad, alpha=lr * recipe.bias_rate_factor)
                        w.grad = None
        return loss.item(), gradients

    def read(self):
        everything = {name: arrays | self.averages.get(name, {}) for name, arrays in self.weights.items()}
        return mapped(lambda tensor: tensor.detach().numpy(), everything)


def _pad(x, layer, value):
    """Rounding up is padding further, unless the extra window would start beyond the map."""
    top, bottom, left, right = layer.padding if isinstance(layer.padding, tuple) else [layer.padding] * 4

    def extra(length, before, after):
        short = -(before + length + after - layer.kernel) % layer.stride
        last_start = before + length + after + short - layer.kernel
        return short if layer.rounding == "ceil" and last_start < before + length else 0

    height, width = x.shape[2:]
    return F.pad(x, (left, right + extra(width, left, right), top, bottom + extra(height, top, bottom)), value=value)


def _locally_connected(x, weight, bias, stride, groups):
    size = weight.shape[-1]
    patches = x.unfold(2, size, stride).unfold(3, size, stride).unflatten(1, (groups, -1))
    z = torch.einsum("ngchwyx,hwgfcyx->ngfhw", patches, weight.unflatten(2, (groups, -1)))
    return z.flatten(1, 2) + bias.permute(2, 0, 1)
