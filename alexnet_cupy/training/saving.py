"""From the devices to the run folder. Among replicas, only the leader does this."""

from dataclasses import replace

import numpy as np

from alexnet_cupy.checkpoint.filter_history import with_epoch
from alexnet_cupy.checkpoint.state import TrainerState
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.models.weights import Weights, by_full_name
from alexnet_cupy.network.network import Network
from alexnet_cupy.training.health import DivergenceError
from alexnet_cupy.training.run_folder import RunFolder


class Saver:
    def __init__(self, network: Network, start: WeightsFile, folder: RunFolder) -> None:
        self._network, self._folder = network, folder
        self._header = start.header()
        self._unsaved_best: WeightsFile | None = None
        self._filters = folder.filter_history(start)
        network.make_room_aside()

    def note_filters(self, epoch: int) -> None:
        if self._filters is not None:
            name = self._network.weighted[0].name
            self._filters = with_epoch(self._filters, epoch, self._network.read(only=name)[name]["weight"])

    def note_best(self, step: int, state: TrainerState) -> None:
        """A short epoch may go unsaved, so its weights wait in memory for the next checkpoint."""
        self._network.set_aside()
        self._unsaved_best = self._header_at(step, state)

    def save(self, step: int, state: TrainerState) -> None:
        weights = _finite(self._network.read("master"), step)
        checkpoint = replace(self._header_at(step, state), weights=weights, momentum=self._network.read("velocity"))
        if self._unsaved_best and self._unsaved_best.step == step:
            best, self._unsaved_best = replace(self._unsaved_best, weights=weights), None
            self._folder.save(checkpoint, best, self._filters)
        else:
            self._folder.save(checkpoint, self._take_best(), self._filters)

    def rescue_best(self) -> None:
        """For a run that fails."""
        if best := self._take_best():
            self._folder.save_best(best)

    def _take_best(self) -> WeightsFile | None:
        best, self._unsaved_best = self._unsaved_best, None
        return best and replace(best, weights=_finite(self._network.read("aside"), best.step))

    def _header_at(self, step: int, state: TrainerState) -> WeightsFile:
        if (scale := self._network.loss_scale).dynamic:
            state.loss_scale, state.loss_scale_good_steps = scale.read(self._network.devices[0])
        return replace(self._header, step=step, state=state.frozen())


def _finite(weights: Weights, step: int) -> Weights:
    if not all(np.isfinite(array).all() for array in by_full_name(weights).values()):
        raise DivergenceError(f"the weights are not finite at step {step:,}")
    return weights
