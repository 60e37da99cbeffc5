"""The training loop: steps, validation after each epoch, and checkpoints."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import inf, isfinite
from signal import Signals

import numpy as np

from alexnet_cupy.batch import Batch, Scores, with_top5
from alexnet_cupy.checkpoint.state import Epoch, EpochSoFar
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.console import ShowProgress, log, progress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.inference.metrics import Labels, mean_class_error
from alexnet_cupy.network.network import Network
from alexnet_cupy.published import describe_known_error, has_known_run
from alexnet_cupy.training.checkpointer import Checkpointer
from alexnet_cupy.training.health import FEW_IMAGES, DivergenceError, LossMonitor
from alexnet_cupy.training.signals import Interruption

COASTING_STEPS = 10
"""Saved momentum decays in about this many steps."""


class Trainer:
    def __init__(
        self,
        network: Network,
        start: WeightsFile,
        labels: Labels,
        checkpointer: Checkpointer | None,
        interruption: Interruption,
        reports_classes: bool,
        on_epoch: Callable[[Epoch], None] | None,
    ) -> None:
        """`start` is a checkpoint, or the initial weights with a new run's state. `labels` are the training set's."""
        self.step, self.settings, self.state = start.step, start.run_settings, start.run_state
        self._network, self._recipe, self._classes = network, start.model.training, len(start.classes)
        self._checkpointer, self._interruption = checkpointer, interruption
        self._reports_classes, self._on_epoch = reports_classes, on_epoch
        shown, run = np.unique(labels) if self.settings.balance else labels, checkpointer.path if checkpointer else None
        self._monitor = LossMonitor(shown, self._recipe.label_smoothing, run)
        # The host queues steps ahead of a GPU, so their scores arrive later.
        self._scored_step, self._latest = self.step, Scores()
        self._signal: Signals | None = None
        self._save_is_due = False
        self._has_known_run = has_known_run(start)
        # An older checkpoint has only each epoch's speed.
        earlier = sum(self.settings.train_images / epoch.images_per_second for epoch in self.state.history)
        self._began = time.monotonic() - (self.state.elapsed_seconds or earlier + self.state.current.seconds)
        self._restore(start)
        if checkpointer:
            network.allocate_snapshot()
            checkpointer.saved_at = time.monotonic()

    def run(self, batches: Iterator[Batch], val: Iterator[Batch], val_labels: Labels, last_step: int) -> Signals | None:
        """Trains up to `last_step`, or until a signal, which it returns. `batches` starts at the current step."""
        try:
            if not self.step and 0 in self.settings.kept_epochs:
                self._save()
            with progress("Step") as show_progress:
                while self._may_go_on():
                    epoch_end = (len(self.state.history) + 1) * self.settings.steps_per_epoch
                    if self.state.scores_start:
                        self._validate_start(val, val_labels)
                    elif self.step >= epoch_end:
                        self._finish_epoch(val, val_labels)
                    elif self.step < last_step:
                        self._train(batches, min(epoch_end, last_step), last_step, show_progress)
                        if self.step < epoch_end:
                            self._save()
                    else:
                        break
            self._save()
        except AlexNetError as error:
            if self._checkpointer:
                with suppress(AlexNetError):
                    self._checkpointer.rescue_best(self._network)
            if isinstance(error, DivergenceError):
                raise AlexNetError(f"Training diverged: {error}. {self._recover(batches)}") from None
            raise
        return self._signal

    # Training

    def _train(self, batches: Iterator[Batch], until: int, last_step: int, show_progress: ShowProgress) -> None:
        """Trains up to step `until`, a signal, or the time to save."""
        current, clock = self.state.current, time.perf_counter()
        started = clock - current.seconds
        while self.step < until and not self._signal:
            batch = next(batches)
            current.data_wait_seconds += time.perf_counter() - clock
            self._network.train(batch, self.step, self._lr(self.step), self.settings.images_at(self.step))
            self.step += 1
            if finished := self._collect():
                self._record(finished)
                current.seconds = time.perf_counter() - started
                show_progress(self.step, last_step, self._status())
            if self._checkpointer:
                self._checkpointer.wait(block=False)
            if self._save_is_due:
                break
            clock = time.perf_counter()
        self._record(self._collect(everything=True))
        current.seconds = time.perf_counter() - started

    def _lr(self, step: int) -> float:
        return self.state.schedule.at(step, self._recipe)

    def _collect(self, everything: bool = False) -> list[Scores]:
        """Returns the scores of finished batches, summed over the ranks.

        The ranks meet here, so this is also where they agree to stop or to save at the same step.
        """
        is_due = bool(self._checkpointer and self._checkpointer.timed_save_is_due)
        reports = self._network.world.gather((self._network.collect(everything), self._interruption.signal, is_due))
        scores, signals, dues = zip(*reports, strict=True)
        self._signal, self._save_is_due = next(filter(None, signals), None), any(dues)
        return [sum(shares, Scores()) for shares in zip(*scores, strict=True)]

    def _may_go_on(self) -> bool:
        self._collect()  # no batch is in flight, so this only asks for signals
        return not self._signal

    def _record(self, finished: list[Scores]) -> None:
        for scores in finished:
            self._scored_step += 1
            if self._scored_step == 1:
                self._record_first_loss(scores.mean_loss)
            self._latest = scores + self._latest if self._latest.images < FEW_IMAGES else scores
            self._require_no_divergence(self._latest, "loss", self._scored_step)
            self._monitor.add(self._scored_step, scores.mean_loss)
            self.state.current.scores += scores

    def _status(self) -> str:
        current = self.state.current
        return (
            f"epoch {len(self.state.history) + 1}  loss {self._monitor.smoothed:.3f}  "
            f"{current.scores.images / current.seconds:,.0f} images/s  "
            f"data wait {current.data_wait_seconds / current.seconds:.0%}"
        )

    def _save(self, throttled: bool = False) -> None:
        def save() -> None:
            assert self._checkpointer
            self.state.elapsed_seconds = time.monotonic() - self._began
            self._checkpointer.save(self._network, self.step, throttled)

        self._network.world.from_rank_0(save)  # so that every rank hears if the weights are not finite

    # Validation

    def _validate(self, batches: Iterator[Batch], images: int) -> Scores | None:
        """Returns None after a signal. The resumed run will then validate."""
        validation, batch_size = Scores(), self.settings.batch_size
        for start in range(0, images, batch_size):
            self._network.infer(next(batches), min(batch_size, images - start))
            validation = sum(self._collect(), validation)
            if self._signal:
                return None
        return sum(self._collect(everything=True), validation)

    def _validate_start(self, batches: Iterator[Batch], labels: Labels) -> None:
        """Makes the net of --init the first `best.h5`, so that fine-tuning cannot make that file worse."""
        if not (validation := self._validate(batches, len(labels))):
            return
        self.state.scores_start = False
        if isfinite(validation.loss):
            self.state.start = epoch = self._epoch(0, validation, labels)
            self._keep_best(epoch.deciding_error(self.settings.balance))
            log.info("Before training: %s", self._describe_errors(epoch))
            self._save()

    def _finish_epoch(self, batches: Iterator[Batch], labels: Labels) -> None:
        if not (validation := self._validate(batches, len(labels))):
            return
        state, number, epochs = self.state, len(self.state.history) + 1, self.settings.epochs
        # Early on, batch normalisation's running averages may lag far behind a healthy net.
        may_lag = self._network.model.images_together > 1 and number < epochs
        if not (may_lag and isfinite(validation.loss)):
            self._require_no_divergence(validation, "validation loss", self.step)
        state.history.append(epoch := self._epoch(number, validation, labels))
        state.current = EpochSoFar()
        error = epoch.deciding_error(self.settings.balance)
        state.schedule.validated(self.step, error, self._recipe)
        # Small sets often tie. The later epoch then wins, but not over the net of --init.
        if state.best_error is None or error < state.best_error or (error == state.best_error and state.best_step):
            self._keep_best(error)
        if self._checkpointer:
            self._checkpointer.keep_filters(self._network, number)
        known = f"  ({describe_known_error(number)})" if self._has_known_run else ""
        log.info(
            f"epoch {number:>{len(str(epochs))}}/{epochs}  lr {epoch.lr:<7.2g} loss {epoch.train_loss:.3f}  "
            f"{self._describe_errors(epoch)}  {epoch.images_per_second:,.0f} images/s{known}"
        )
        self._save(throttled=not self._save_is_due)
        if self._checkpointer and self._on_epoch:
            self._checkpointer.wait(block=self._checkpointer.is_kept(self.step))  # so that it can read that file
            self._on_epoch(epoch)

    def _epoch(self, number: int, validation: Scores, labels: Labels) -> Epoch:
        """Epoch 0 is the start of a fine-tuning. Its training figures are zero."""
        current = self.state.current
        training, seconds = (current.scores, current.seconds) if number else (Scores(images=1), inf)
        return Epoch(
            epoch=number,
            step=self.step,
            lr=self._lr(self.step - 1) if number else 0,
            train_loss=training.mean_loss,
            train_top1_error=training.top1_error,
            train_top5_error=training.top5_error,
            val_loss=validation.mean_loss,
            val_top1_error=validation.top1_error,
            val_top5_error=validation.top5_error,
            images_per_second=training.images / seconds,
            data_wait_fraction=current.data_wait_seconds / seconds,
            elapsed_seconds=round(time.monotonic() - self._began, 3),
            val_mean_class_error=mean_class_error(labels, validation.missed_labels) if self._reports_classes else None,
        )

    def _describe_errors(self, epoch: Epoch) -> str:
        errors = f"validation error {epoch.val_top1_error:5.1%}{with_top5(epoch.val_top5_error, self._classes, '5.1%')}"
        mean = epoch.val_mean_class_error
        return errors if mean is None else f"{errors}  mean per class {mean:5.1%}"

    def _keep_best(self, error: float) -> None:
        self.state.best_error, self.state.best_step = error, self.step
        if self._checkpointer:
            self._checkpointer.keep_best(self._network, self.step)

    # Divergence

    def _record_first_loss(self, loss: float) -> None:
        if not isfinite(loss):
            raise AlexNetError(
                "The loss is not finite before any update, so the learning rate is not the cause. "
                "Check the model's scale, weight_std, bias, lighting_std and LRN constants"
                + (", or use --precision fp32." if self.settings.precision == "fp16" else ".")
            )
        self.state.first_loss = loss

    def _require_no_divergence(self, scores: Scores, what: str, step: int) -> None:
        if self._monitor.has_diverged(scores, self.state.first_loss):
            size = f"{scores.mean_loss:.3g}, far worse than guessing," if isfinite(scores.loss) else "not finite"
            raise DivergenceError(f"the {what} is {size} at step {step:,}")

    def _recover(self, batches: Iterator[Batch]) -> str:
        """Goes back to the newest checkpoint that is still stable, and returns advice on how to continue."""
        failed_lr, checkpointer, any_saved = self._lr(self._scored_step - 1), self._checkpointer, False
        wider = ", or --precision fp32" if self.settings.precision == "fp16" else ""
        retry = "Run the command again with a lower learning rate, such as --lr"
        for name in ("last.h5", "previous.h5"):
            saved = self._network.world.from_rank_0(partial(checkpointer.read, name) if checkpointer else lambda: None)
            if not (saved and saved.state):
                continue
            any_saved = True
            if self._is_stable(saved, batches):
                if checkpointer and name == "previous.h5":
                    checkpointer.roll_back(saved)
                lower = min(failed_lr / 10, saved.state.schedule.at(saved.step, self._recipe) or failed_lr)
                return f"The checkpoint of step {saved.step:,} is sound, and is kept. {retry} {lower:.2g}{wider}."
        lower = min(self.settings.lr / 10, self._recipe.learning_rate, 0.1)
        if not any_saved:
            return f"Nothing was saved. {retry} {lower:.2g}{wider}."
        return f"The saved weights are ruined too. Start anew in another --run, with --lr {lower:.2g} or less{wider}."

    def _is_stable(self, checkpoint: WeightsFile, batches: Iterator[Batch]) -> bool:
        """Trains a few steps at a learning rate of zero. If the loss diverges even then, no lower one can help."""
        self._collect(everything=True)
        self._restore(checkpoint)
        for _ in range(COASTING_STEPS):
            self._network.train(next(batches), self.step, 0, self.settings.images_at(self.step))
            self.step += 1
            if self._monitor.has_diverged(self._collect(everything=True)[0], self.state.first_loss):
                return False
        return True

    def _restore(self, checkpoint: WeightsFile) -> None:
        self._network.assign(checkpoint.weights, checkpoint.momentum)
        if (state := checkpoint.run_state).loss_scale:
            self._network.loss_scale.assign(state.loss_scale, state.loss_scale_good_steps)
