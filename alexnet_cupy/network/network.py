"""A model on its devices: queue a batch, and collect its scores later."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.backends.peer_copy import PeerCopy
from alexnet_cupy.backends.process_group import SINGLE_PROCESS, ProcessGroup
from alexnet_cupy.batch import Batch, Scores
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.layers.activation import Response, WeightedLayer
from alexnet_cupy.layers.base import Layer, LayerArray, Maps
from alexnet_cupy.layers.batch_norm import BatchNorm
from alexnet_cupy.layers.exchange import OwnHalf
from alexnet_cupy.layers.softmax import SoftmaxLoss
from alexnet_cupy.models.schema import ModelSpec, WeightedSpec
from alexnet_cupy.models.shapes import declared_arrays
from alexnet_cupy.models.weights import Weights
from alexnet_cupy.network.assembly import Options, assemble
from alexnet_cupy.network.input_stage import InputStage
from alexnet_cupy.network.sgd import LossScale, Sgd
from alexnet_cupy.network.step import Step
from alexnet_cupy.network.step_params import InFlight, StepParams, fill_record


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
        fused: bool = True,
        input_gradient: bool = False,
        world: ProcessGroup = SINGLE_PROCESS,
        set_size: int | None = None,
    ) -> None:
        """The weights start at zero: `assign` them. Of each batch, this replica takes its `places`.

        Unfused, every layer of the model writes its own maps. `input_gradient` makes room for `trace_back`.
        `set_size` is the number of training images, in case they do not fill one batch.
        """
        if len(devices) > model.columns:
            raise AlexNetError(f"{model.name} has one column, so it runs on one GPU. Give --gpus one id.")
        places = world.places(batch_size, model.images_together)
        self.model, self.devices, self.world, self.places = model, devices, world, places
        self.batch_size, self._declared = len(self.places), declared_arrays(model, classes)
        # Every image pushes as hard as any other. Averaged over itself, a last batch of one would take a whole step.
        self._full_batch = min(batch_size, set_size or batch_size)
        self.link = link = PeerCopy(devices) if len(devices) == 2 else None
        self._controls = {device: StepParams(device, self.batch_size) for device in devices}
        self.loss_scale = LossScale(devices, link)
        self._in_flight = InFlight(devices[0], self.batch_size)
        self.input_stage = InputStage(self._controls, link, model.input, mean, self._in_flight, input_gradient)

        learners = [name for name in self._declared if learning and name not in frozen]
        options = Options(learners, row_wise, fused, seed, self.places.start)
        self.layers, self._outputs = assemble(model, classes, self.input_stage.images, self._controls, link, options)
        first = self._controls[devices[0]]
        scale, smoothing = self.loss_scale.value[devices[0]], model.training.label_smoothing
        self.loss = SoftmaxLoss(self._outputs[-1][0], classes, first.labels, first.count, scale, smoothing)
        self.layers.append(self.loss)
        self.weighted = [layer for layer in self.layers if isinstance(layer, WeightedLayer)]

        own_decay = {spec.name: spec.weight_decay for spec in model.layers if isinstance(spec, WeightedSpec)}
        self.sgd = Sgd(self.layers, model.training, own_decay)
        rates = {device: controls.lr for device, controls in self._controls.items()}
        self.step = Step(self.layers, self.sgd, rates, self.loss_scale, world)
        self._inference = devices[0].compile(self.step.infer)
        if input_gradient:
            self._tracing = devices[0].compile(self.step.trace_back)
        if learning:
            self._training = devices[0].compile(self.step.train)

    def train(self, batch: Batch, step: int, lr: float, images: int | None = None) -> None:
        """Queue one step: forward, backward and update. Call `collect` after each.

        Among replicas, `batch` is this one's share of a batch of `images`.
        """
        self._queue(self._training, batch, step, lr, images or len(batch.labels), divisor=self._full_batch)

    def infer(self, batch: Batch, images: int | None = None) -> None:
        """Queue a forward pass without dropout. Call `collect` after each."""
        images = images or len(batch.labels)
        self._queue(self._inference, batch, 0, 0, images, divisor=images)

    def trace_back(self, logit_gradient: NDArray[Any]) -> None:
        """After `infer`, carry a gradient of (images, classes) from the logits down to the input."""
        logits, (images, classes) = self.loss.logits, logit_gradient.shape
        padded = np.zeros(logits.value.shape)
        padded[:images, 0, 0, :classes] = logit_gradient
        logits.device.upload(padded, logits.gradient)
        self._tracing()

    def _queue(self, work: Callable[[], None], batch: Batch, step: int, lr: float, images: int, divisor: int) -> None:
        own = len(range(images)[self.places.start : self.places.stop])
        record = self._in_flight.next_record()
        fill_record(record, batch, step, lr, (own, divisor))
        for controls in self._controls.values():
            controls.load(record)
        self.input_stage.load(batch)
        work()
        self._in_flight.add(self.loss.scores, own, is_test=work is self._inference, keep_alive=batch)

    def collect(self, everything: bool = False) -> list[Scores]:
        """The scores of the oldest batches, in order: of all, or of just enough to make room for more."""
        return self._in_flight.collect(everything)

    def read_hidden(self) -> NDArray[Any]:
        """The last batch's last hidden layer, before its dropout, ordered by channel, y and x."""
        earlier = self.layers[: self.layers.index(self.weighted[-1])]
        hidden = [layer for layer in earlier if isinstance(layer, WeightedLayer | BatchNorm | Response | OwnHalf)]
        return self._read_rows([layer.output for layer in hidden[-len(self.devices) :]])

    def read_last_input(self) -> NDArray[Any]:
        """Likewise, but after any dropout: what the last layer's weights multiply."""
        return self._read_rows([self.weighted[-1].input])

    def _read_rows(self, shares: Sequence[Maps]) -> NDArray[Any]:
        return _join(shares, "value").reshape(self.batch_size, -1)

    def read_logits(self) -> NDArray[Any]:
        return self._read_rows([self.loss.logits])[:, : self.loss.probabilities.shape[1]]

    def read_maps(self, number: int, what: Literal["value", "gradient"] = "value") -> NDArray[Any]:
        """The output of the model's layer of that number, if unfused, as (images, channels, height, width)."""
        return _join(self._outputs[number], what)

    def read_input_gradient(self) -> NDArray[Any]:
        """After `trace_back`. Both columns read the image, so it is the sum of theirs."""
        shares = [
            maps.device.download(maps.gradient).astype(maps.device.master_dtype) for maps in self.input_stage.images
        ]
        return np.asarray(np.sum(shares, axis=0))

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
                own = {key: np.split(whole[key], len(layers), specs[key].column_axis)[number] for key in whole}
                yield from ((layer.arrays[key], values) for key, values in layer.from_file(own).items())

    def allocate_snapshot(self) -> None:
        for array in self._arrays():
            array.allocate_snapshot()

    def snapshot(self) -> None:
        """Keep the weights as they are now, in the host's memory."""
        for array in self._arrays():
            array.snapshot()

    def _arrays(self) -> list[LayerArray]:
        return [array for layer in self.layers for array in layer.arrays.values()]

    def read(
        self, what: Literal["master", "snapshot", "velocity", "gradient"] = "master", only: str | None = None
    ) -> Weights:
        """The weights, those set aside, the momentum or the last gradient, once everything queued has run."""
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
            weights[name] = {key: np.concatenate([own[key] for own in shares], specs[key].column_axis) for key in keys}
        return weights

    def _holders(self, name: str) -> list[Layer]:
        """The layer of that name, once for each device that has a share of it."""
        return [layer for layer in self.layers if layer.arrays and layer.name == name]


def _join(shares: Sequence[Maps], what: str) -> NDArray[Any]:
    return np.concatenate([own.device.download(getattr(own, what)) for own in shares], axis=3).transpose(0, 3, 1, 2)
