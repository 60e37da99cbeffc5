"""A model on its devices: queue a batch, and collect its scores later."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.backends.interface import Device
from alexnet_cupy.backends.link import Link
from alexnet_cupy.backends.team import ALONE, Team
from alexnet_cupy.batch import Batch, Scores
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.layers.exchange import Exchange
from alexnet_cupy.layers.response import Response
from alexnet_cupy.layers.softmax import SoftmaxLoss
from alexnet_cupy.layers.weighted import WeightedLayer
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.shapes import weighted_layers
from alexnet_cupy.models.weights import LayerArrays, Weights
from alexnet_cupy.network.assembly import assemble
from alexnet_cupy.network.controls import Controls, fill_record
from alexnet_cupy.network.in_flight import InFlight
from alexnet_cupy.network.intake import Intake
from alexnet_cupy.network.sgd import LossScale, Sgd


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
        compact: bool = True,
        team: Team = ALONE,
    ) -> None:
        """The weights start at zero: `assign` them. Of each batch, this replica takes its `places`."""
        if len(devices) > model.columns:
            raise AlexNetError(f"{model.name} has one column, so it runs on one GPU. Give --gpus one id.")
        self.model, self.devices, self.team, self.places = model, devices, team, team.places(batch_size)
        self.batch_size = len(self.places)
        self.link = link = Link(devices) if len(devices) == 2 else None
        self._controls = {device: Controls(device, self.batch_size) for device in devices}
        self.loss_scales = {device: LossScale(device) for device in devices}
        self._in_flight = InFlight(devices[0], self.batch_size)
        self.intake = Intake(devices, link, [*self._controls.values()], model.input, mean, self._in_flight.slots)

        learners = {layer.name for layer in weighted_layers(model, classes) if learning and layer.name not in frozen}
        self.layers, logits = assemble(
            model,
            classes,
            self.intake.images,
            self._controls,
            link,
            seed=seed,
            first_image=self.places.start,
            learners=learners,
            compact=compact,
        )
        first = self._controls[devices[0]]
        self.loss = SoftmaxLoss(logits, classes, first.labels, first.count, self.loss_scales[devices[0]].value)
        self.layers.append(self.loss)
        self.weighted = [layer for layer in self.layers if isinstance(layer, WeightedLayer)]

        # Exchanges normally keep the second device from starting a batch while the first is still reading
        # what it was sent for the last. If no gradient crosses back, it takes three to do so.
        exchanges = [layer for layer in self.layers if isinstance(layer, Exchange)]
        self._batch_done = devices[0].main.event() if 0 < len(exchanges) < 3 else None
        self._gradient_crosses = any(exchange.halves[0].gradient is not None for exchange in exchanges)
        self._inference = devices[0].compile(self._infer)
        if learning:
            self.sgd = Sgd(
                model,
                [layer for layer in self.weighted if layer.learning],
                self._controls,
                self.loss_scales,
                link,
                team,
            )
            self._training = devices[0].compile(self._train)

    def _train(self) -> None:
        for layer in self.layers:
            layer.forward(training=True)
        for layer in reversed(self.layers):
            layer.backward()
            if isinstance(layer, WeightedLayer) and layer.learning:
                self.sgd.learn(layer)
        self.sgd.finish()
        if not self._gradient_crosses:
            self._hold_second_device()

    def _infer(self) -> None:
        for layer in self.layers:
            layer.forward(training=False)
        self._hold_second_device()

    def _hold_second_device(self) -> None:
        if self._batch_done:
            self._batch_done.record()
            self.devices[1].main.wait(self._batch_done)

    def train(self, batch: Batch, step: int, rate: float, images: int | None = None) -> None:
        """Queue one step: forward, backward and update. Call `collect` after each.

        Among replicas, `batch` is this one's share of a batch of `images`.
        """
        self._queue(self._training, batch, step, rate, images)

    def infer(self, batch: Batch, images: int | None = None) -> None:
        """Queue a forward pass without dropout. Call `collect` after each."""
        self._queue(self._inference, batch, 0, 0, images)

    def _queue(self, work: Callable[[], None], batch: Batch, step: int, rate: float, images: int | None) -> None:
        images = images or len(batch.labels)
        own = len(range(images)[self.places.start : self.places.stop])
        record = self._in_flight.next_record()
        fill_record(record, batch, step, rate, (own, images))
        for controls in self._controls.values():
            controls.load(record)
        self.intake.load(batch, self._in_flight.next_slot)
        work()
        self._in_flight.add(self.loss.scores, own, keep_alive=batch)

    def collect(self, everything: bool = False) -> list[Scores]:
        """The scores of the oldest batches, in order: of all, or of just enough to make room for more."""
        return self._in_flight.collect(everything)

    def read_hidden(self) -> NDArray[Any]:
        """The last batch's last hidden layer, before its dropout, ordered by channel, y and x."""
        earlier = self.layers[: self.layers.index(self.weighted[-1])]
        hidden = [layer for layer in earlier if isinstance(layer, WeightedLayer | Response)][-len(self.devices) :]
        maps = np.concatenate([layer.output.device.download(layer.output.value) for layer in hidden], axis=3)
        return maps.transpose(0, 3, 1, 2).reshape(self.batch_size, -1)

    def assign(self, weights: Weights, momentum: Weights | None = None) -> None:
        for layer, weight, bias in self._shares(weights):
            layer.weight.assign(weight)
            layer.bias.assign(bias)
        for layer, weight, bias in self._shares(momentum or {}):
            if layer.learning:
                layer.device.upload(weight, layer.weight.velocity)
                layer.device.upload(bias, layer.bias.velocity)

    def _shares(self, arrays: Weights) -> Iterator[tuple[WeightedLayer, NDArray[Any], NDArray[Any]]]:
        for name, whole in arrays.items():
            layers = [layer for layer in self.weighted if layer.name == name]
            weights, biases = (np.split(array, len(layers), axis=whole.bias.ndim - 1) for array in whole)
            for layer, weight, bias in zip(layers, weights, biases, strict=True):
                yield layer, layer.weight_from_file(weight), layer.bias_from_file(bias)

    def read(self, what: Literal["master", "velocity", "gradient"] = "master") -> Weights:
        """The weights, their momentum or their last gradient, once everything queued has run."""
        shares: dict[str, list[LayerArrays]] = {}
        for layer in self.weighted:
            weight, bias = (parameter.read(what) for parameter in (layer.weight, layer.bias))
            shares.setdefault(layer.name, []).append(
                LayerArrays(layer.weight_to_file(weight), layer.bias_to_file(bias))
            )
        return {
            name: LayerArrays(*(np.concatenate(parts, axis=own[0].bias.ndim - 1) for parts in zip(*own, strict=True)))
            for name, own in shares.items()
        }
