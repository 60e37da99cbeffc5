"""The training loop: steps, validation after each epoch, and checkpoints."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from math import isfinite

import numpy as np

from alexnet_cupy.batch import Batch, Scores
from alexnet_cupy.checkpoint.state import Epoch, EpochSoFar
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.models.weights import by_full_name
from alexnet_cupy.network.network import Network
from alexnet_cupy.progress import ShowProgress
from alexnet_cupy.training.health import LossWatch, diverged
from alexnet_cupy.training.lockstep import Lockstep
from alexnet_cupy.training.run_folder import RunFolder

log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        network: Network,
        start: WeightsFile,
        folder: RunFolder | None,
        watch: LossWatch,
        lockstep: Lockstep,
        show_progress: ShowProgress,
    ) -> None:
        """`start` is a checkpoint, or the initial weights with the state of a new run. Only the leader has a folder."""
        assert start.settings and start.state
        self.step, self.settings, self.state = start.step, start.settings, start.state
        self._network, self._lockstep, self._folder = network, lockstep, folder
        self._watch, self._show = watch, show_progress
        self._header = replace(start, weights={}, momentum=None)
        self._scored_step = self.step
        self._has_news = start.momentum is None

        network.assign(start.weights, start.momentum)
        if self.state.loss_scale:
            network.loss_scale.assign(self.state.loss_scale, self.state.loss_scale_good_steps)

    def run(self, batches: Iterator[Batch], held_out: Iterator[Batch], held_out_images: int, last_step: int) -> None:
        """`batches` starts at the current step. Both streams run on through the epochs."""
        while self._lockstep.may_go_on():
            epoch_end = (len(self.state.history) + 1) * self.settings.steps_per_epoch
            if self.step >= epoch_end:
                self._finish_epoch(held_out, held_out_images)
            elif self.step < last_step:
                self._train(batches, min(epoch_end, last_step), last_step)
                if self.step < epoch_end:
                    self._save()
            else:
                break
        self._save()

    def _train(self, batches: Iterator[Batch], until: int, last_step: int) -> None:
        """Up to step `until`, a signal, or the time to save."""
        current, clock = self.state.current, time.perf_counter()
        started = clock - current.seconds
        while self.step < until and not self._lockstep.signal:
            batch = next(batches)
            current.data_wait_seconds += time.perf_counter() - clock
            self._network.train(batch, self.step, self._rate(self.step), self.settings.images_at(self.step))
            self.step += 1
            self._has_news = True
            if self._score(self._lockstep.collect()):
                current.seconds = time.perf_counter() - started
                self._show(self.step, last_step, self._status())
            if self._folder:
                self._folder.wait(block=False)
            if self._lockstep.save_is_due:
                break
            clock = time.perf_counter()
        self._score(self._lockstep.collect(everything=True))
        current.seconds = time.perf_counter() - started

    def _score(self, finished: list[Scores]) -> bool:
        for scores in finished:
            self._scored_step += 1
            if not self._watch.is_finite(self._scored_step, scores.mean_loss):
                raise self._diverged("the loss is", self._scored_step)
            self.state.current.scores += scores
        return bool(finished)

    def _finish_epoch(self, batches: Iterator[Batch], images: int) -> None:
        validation, batch_size = Scores(), self.settings.batch_size
        for start in range(0, images, batch_size):
            self._network.infer(next(batches), min(batch_size, images - start))
            validation = sum(self._lockstep.collect(), validation)
            if self._lockstep.signal:  # the next run will validate
                return
        validation = sum(self._lockstep.collect(everything=True), validation)
        if not isfinite(validation.loss):
            raise self._diverged("the validation loss is", self.step)

        state, current = self.state, self.state.current
        epoch = Epoch(
            epoch=len(state.history) + 1,
            step=self.step,
            lr=self._rate(self.step - 1),
            train_loss=current.scores.mean_loss,
            train_top1_error=current.scores.top1_error,
            train_top5_error=current.scores.top5_error,
            val_loss=validation.mean_loss,
            val_top1_error=validation.top1_error,
            val_top5_error=validation.top5_error,
            images_per_second=current.scores.images / current.seconds,
            data_wait_fraction=current.data_wait_seconds / current.seconds,
        )
        state.history.append(epoch)
        state.current = EpochSoFar()
        state.schedule.validated(self.step, validation.top1_error, self._network.model.training)
        if state.best_error is None or validation.top1_error <= state.best_error:  # small sets often tie
            state.best_error, state.best_step = validation.top1_error, self.step
        log.info("%s", _summary(epoch, self.settings.epochs))
        self._has_news = True
        self._save()

    def _save(self) -> None:
        if not (self._has_news and self._folder):
            return
        self._folder.wait()  # so that only one copy of the weights is ever waiting for the disk
        weights, momentum = self._network.read("master"), self._network.read("velocity")
        if not all(np.isfinite(array).all() for array in by_full_name(weights).values()):
            raise self._diverged("the weights are", self.step)
        if (scale := self._network.loss_scale).dynamic:
            self.state.loss_scale, self.state.loss_scale_good_steps = scale.read(self._network.devices[0])
        state = self.state.model_copy(deep=True)
        self._folder.save(replace(self._header, weights=weights, momentum=momentum, step=self.step, state=state))
        self._has_news, self._lockstep.saved_at = False, time.monotonic()

    def _rate(self, step: int) -> float:
        return self.state.schedule.at(step, self._network.model.training)

    def _diverged(self, what: str, step: int) -> Exception:
        return diverged(what, step, self._rate(step - 1), self.settings.precision)

    def _status(self) -> str:
        current = self.state.current
        return (
            f"epoch {len(self.state.history) + 1}  loss {self._watch.smoothed:.3f}  "
            f"{current.scores.images / current.seconds:,.0f} images/s  "
            f"data wait {current.data_wait_seconds / current.seconds:.0%}"
        )


def _summary(epoch: Epoch, epochs: int) -> str:
    return (
        f"epoch {epoch.epoch:>{len(str(epochs))}}/{epochs}  rate {epoch.lr:<7.2g} loss {epoch.train_loss:.3f}  "
        f"validation error {epoch.val_top1_error:5.1%} (top-5 {epoch.val_top5_error:5.1%})  "
        f"{epoch.images_per_second:,.0f} images/s"
    )
