"""A model on its devices. The caller queues batches, and collects their scores later."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.backends.peer_copy import PeerCopy
from alexnet_cupy.backends.process_group import SINGLE_PROCESS, ProcessGroup
from alexnet_cupy.batch import Batch, Scores
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.layers.activation import FusedActivation, WeightedLayer
from alexnet_cupy.layers.base import Layer, LayerArray, Maps
from alexnet_cupy.layers.batch_norm import BatchNorm
from alexnet_cupy.layers.exchange import ColumnSlice
from alexnet_cupy.layers.softmax import SoftmaxLoss
from alexnet_cupy.models.schema import ModelSpec, WeightedSpec
from alexnet_cupy.models.shapes import declared_arrays
from alexnet_cupy.models.weights import Weights
from alexnet_cupy.network.assembly import BuildOptions, assemble
from alexnet_cupy.network.input_stage import InputStage
from alexnet_cupy.network.sgd import LossScale, Sgd
from alexnet_cupy.network.step import Step
from alexnet_cupy.network.step_params import StepQueue


class Network:
    def __init__(
        self,
        model: ModelSpec,
        classes: int,
        mean: NDArray[np.float32],
        devices: Sequence[Device],
        batch_size: int,
        *,
        seed: int = 0,
        learning: bool = True,
        frozen: Collection[str] = (),
        row_wise: bool = True,
        winograd: bool = True,
        fused: bool = True,
        input_gradient: bool = False,
        world: ProcessGroup = SINGLE_PROCESS,
        set_size: int | None = None,
    ) -> None:
        """The weights start at zero, so call `assign` next. This replica handles `places` of each batch.

        With `fused=False`, every layer of the model writes its output. `input_gradient` allows `backpropagate`.
        With `row_wise=False`, every convolution is by plain im2col. `winograd` matters only on a CPU.
        `set_size` is the number of training images, which matters if they do not fill one batch.
        """
        if len(devices) > model.columns:
            raise AlexNetError(f"{model.name} has one column, so it runs on one GPU. Give --gpus one id.")
        places = world.places(batch_size, model.images_together)
        self.model, self.devices, self.world, self.places = model, devices, world, places
        self.batch_size, self._declared = len(self.places), declared_arrays(model, classes)
        # Gradients are divided by the full batch size, so that an image in a short batch does not count for more.
        self._full_batch = min(batch_size, set_size or batch_size)
        self.peer_copy = peer_copy = PeerCopy(devices) if len(devices) == 2 else None
        self.loss_scale = LossScale(devices, peer_copy)
        self._steps = StepQueue(devices, self.batch_size)
        self.input_stage = InputStage(self._steps, peer_copy, model.input, mean, input_gradient)

        trainable = [name for name in self._declared if learning and name not in frozen]
        options, params = BuildOptions(trainable, row_wise, winograd, fused, seed, places.start), self._steps.params
        self.layers, self._outputs = assemble(model, classes, self.input_stage.images, params, peer_copy, options)
        first = params[devices[0]]
        scale, smoothing = self.loss_scale.value[devices[0]], model.training.label_smoothing
        self.loss = SoftmaxLoss(self._outputs[-1][0], classes, first.labels, first.count, scale, smoothing)
        self.layers.append(self.loss)
        self.weighted = [layer for layer in self.layers if isinstance(layer, WeightedLayer)]
        self._arrays = [array for layer in self.layers for array in layer.arrays.values()]

        layer_decay = {spec.name: spec.weight_decay for spec in model.layers if isinstance(spec, WeightedSpec)}
        self.sgd = Sgd(self.layers, model.training, layer_decay)
        lrs = {device: params[device].lr for device in devices}
        self.step = Step(self.layers, self.sgd, lrs, self.loss_scale, world, self.input_stage.exchanged)
        self._inference = devices[0].compile(self.step.infer)
        if input_gradient:
            self._backward = devices[0].compile(self.step.backward)
        if learning:
            self._training = devices[0].compile(self.step.train)

    def train(self, batch: Batch, step: int, lr: float, images: int | None = None) -> None:
        """Queues one training step: forward, backward and update. Call `collect` after each step.

        With several replicas, `batch` is this replica's share of a batch of `images`.
        """
        self._begin(batch, step, lr, images or len(batch.labels), divisor=self._full_batch)
        self.input_stage.load(batch)
        self._training()
        self._steps.end(self.loss.scores, is_test=False, keep_alive=batch)

    def infer(self, batch: Batch, images: int | None = None) -> None:
        """Queues a forward pass in test mode. Call `collect` after each pass."""
        images = images or len(batch.labels)
        self._begin(batch, 0, 0, images, divisor=images)
        if self.devices[0].gpu_id is None:
            self.input_stage.load(batch, slice(len(batch.labels)))
            self.devices[0].compile(partial(self.step.infer_first, len(batch.labels)))()
        else:
            self.input_stage.load(batch)
            self._inference()
        self._steps.end(self.loss.scores, is_test=True, keep_alive=batch)

    def backpropagate(self, logit_gradient: NDArray[Any]) -> None:
        """Backpropagates a gradient of shape (images, classes) from the logits to the input. Call it after `infer`."""
        logits, (images, classes) = self.loss.logits, logit_gradient.shape
        padded = np.zeros(logits.value.shape)
        padded[:images, 0, 0, :classes] = logit_gradient
        logits.device.upload(padded, logits.gradient)
        self._backward()

    def _begin(self, batch: Batch, step: int, lr: float, images: int, divisor: int) -> None:
        count = len(range(images)[self.places.start : self.places.stop])
        self._steps.begin(batch, step, lr, count, divisor)

    def collect(self, everything: bool = False) -> list[Scores]:
        """Returns the scores of the oldest queued batches, in order: all of them, or enough to make room for more."""
        return self._steps.collect(everything)

    def read_hidden(self) -> NDArray[Any]:
        """Returns the last hidden layer of the latest batch, before dropout, ordered by channel, y and x."""
        earlier = self.layers[: self.layers.index(self.weighted[-1])]
        hidden = [
            layer for layer in earlier if isinstance(layer, WeightedLayer | BatchNorm | FusedActivation | ColumnSlice)
        ]
        return self._read_rows([layer.output for layer in hidden[-len(self.devices) :]])

    def read_last_input(self) -> NDArray[Any]:
        """Returns the input of the last layer, which is the last hidden layer after dropout."""
        return self._read_rows([self.weighted[-1].input])

    def _read_rows(self, shares: Sequence[Maps]) -> NDArray[Any]:
        return _join(shares, "value").reshape(self.batch_size, -1)

    def read_logits(self) -> NDArray[Any]:
        return self._read_rows([self.loss.logits])[:, : self.loss.probabilities.shape[1]]

    def read_maps(self, number: int, what: Literal["value", "gradient"] = "value") -> NDArray[Any]:
        """Returns the output of layer `number` as (images, channels, height, width). Needs `fused=False`.

        On a CPU it is a view, which the next pass overwrites.
        """
        if len(self.devices) == 1 and self.devices[0].gpu_id is None:
            return np.asarray(getattr(self._outputs[number][0], what)).transpose(0, 3, 1, 2)
        return _join(self._outputs[number], what)

    def read_input_gradient(self) -> NDArray[Any]:
        """Returns the result of `backpropagate`. Both columns read the image, so their gradients are added."""
        shares = [maps.device.download(maps.gradient) for maps in self.input_stage.images]
        return np.asarray(np.array(shares, self.devices[0].master_dtype).sum(axis=0))

    def assign(self, weights: Weights, momentum: Weights | None = None) -> None:
        for array, values in self._shares(weights):
            array.assign(values)
        for array, values in self._shares(momentum or {}):
            if array in self.sgd.velocity:
                array.device.upload(values, self.sgd.velocity[array])

    def _shares(self, weights: Weights) -> Iterator[tuple[LayerArray, NDArray[Any]]]:
        for name, whole in weights.items():
            layers, specs = self._holders(name), self._declared[name]
            for number, layer in enumerate(layers):
                share = {key: np.split(whole[key], len(layers), specs[key].column_axis)[number] for key in whole}
                yield from ((layer.arrays[key], values) for key, values in layer.from_file(share).items())

    def allocate_snapshot(self) -> None:
        for array in self._arrays:
            array.allocate_snapshot()

    def snapshot(self) -> None:
        """Copies the current weights to host memory, for a later `read("snapshot")`."""
        for array in self._arrays:
            array.snapshot()

    def read(
        self, what: Literal["master", "snapshot", "velocity", "gradient"] = "master", only: str | None = None
    ) -> Weights:
        """Waits for all queued work, and returns the weights, the snapshot, the momentum or the latest gradient."""
        is_weights = what in ("master", "snapshot")

        def fetch(array: LayerArray) -> NDArray[Any]:
            if is_weights:
                return array.read() if what == "master" else array.read_snapshot()
            if array.gradient is None:  # it is frozen
                return np.zeros(array.value.shape, array.device.master_dtype)
            return array.read_gradient() if what == "gradient" else array.device.download(self.sgd.velocity[array])

        weights = {}
        for name in [only] if only else self._declared:
            specs = self._declared[name]
            keys = [key for key, spec in specs.items() if spec.learns or is_weights]
            shares = [layer.to_file({key: fetch(layer.arrays[key]) for key in keys}) for layer in self._holders(name)]
            weights[name] = {
                key: np.concatenate([each[key] for each in shares], specs[key].column_axis) for key in keys
            }
        return weights

    def _holders(self, name: str) -> list[Layer]:
        """Returns the layer with this name, once for each device that holds a share of it."""
        return [layer for layer in self.layers if layer.arrays and layer.name == name]


def _join(shares: Sequence[Maps], what: str) -> NDArray[Any]:
    return np.concatenate([maps.device.download(getattr(maps, what)) for maps in shares], axis=3).transpose(0, 3, 1, 2)
