"""The training loop: steps, validation after each epoch, and checkpoints."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import inf, isfinite
from signal import Signals

from alexnet_cupy.backends.process_group import ProcessGroup
from alexnet_cupy.batch import Batch, Scores, with_top5
from alexnet_cupy.checkpoint.state import Epoch, EpochSoFar, Settings
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.console import ShowProgress
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.inference.metrics import Labels, mean_class_error
from alexnet_cupy.models.schema import TrainingSpec
from alexnet_cupy.network.network import Network
from alexnet_cupy.training.checkpointer import RunFolder, Saver
from alexnet_cupy.training.health import FEW_IMAGES, DivergenceError, LossWatch
from alexnet_cupy.training.signals import Interruption

SECONDS_BETWEEN_SAVES = 300.0

log = logging.getLogger(__name__)

COASTING_STEPS = 10
"""In about this many steps, a checkpoint's momentum has had its way."""

OnEpoch = Callable[[Epoch], None]


class StepSync:
    def __init__(self, network: Network, interruption: Interruption) -> None:
        self._network, self._interruption = network, interruption
        self.signal: Signals | None = None
        """Any replica's, as of the last meeting."""
        self.saved_at, self.save_is_due = time.monotonic(), False

    def collect(self, everything: bool = False) -> list[Scores]:
        """As `Network.collect`, but each batch's scores are summed over the replicas."""
        finished = self._network.collect(everything)
        is_due = time.monotonic() - self.saved_at > SECONDS_BETWEEN_SAVES
        reports = self._network.world.gather((finished, self._interruption.signal, is_due))
        scores, signals, dues = zip(*reports, strict=True)
        self.signal, self.save_is_due = next(filter(None, signals), None), dues[0]  # only the leader saves
        return [sum(shares, Scores()) for shares in zip(*scores, strict=True)]

    def may_go_on(self) -> bool:
        """For when no batch is in flight."""
        self.collect()
        return not self.signal


class Trainer:
    def __init__(
        self,
        network: Network,
        start: WeightsFile,
        folder: RunFolder | None,
        watch: LossWatch,
        sync: StepSync,
        show_progress: ShowProgress,
        reports_classes: bool = False,
        on_epoch: OnEpoch = lambda _: None,
    ) -> None:
        """`start` is a checkpoint, or the initial weights with the state of a new run. Only the leader has a folder."""
        assert start.settings and start.state
        self.step, self.settings, self.state = start.step, start.settings, start.state
        self._network, self._sync, self._folder = network, sync, folder
        self._watch, self._show, self._reports_classes = watch, show_progress, reports_classes
        self._saver, self._classes = folder and Saver(network, start, folder), len(start.classes)
        self._scored_step, self._has_news = self.step, start.momentum is None
        self._on_epoch, self._latest = on_epoch, Scores()
        self._restore(start)

    def run(self, batches: Iterator[Batch], held_out: Iterator[Batch], held_out_labels: Labels, last_step: int) -> None:
        """`batches` starts at the current step. Both streams run on through the epochs."""
        try:
            self._run(batches, held_out, held_out_labels, last_step)
        except AlexNetError as error:
            if self._saver:
                with suppress(AlexNetError):
                    self._saver.rescue_best()
            if not isinstance(error, DivergenceError):
                raise
            rate, recipe = self._rate(self._scored_step - 1), self._network.model.training
            is_sane = partial(self._coasts_calmly, batches)
            remedy = way_out(self._network.world, self._folder, is_sane, rate, self.settings, recipe)
            raise AlexNetError(f"Training diverged: {error}. {remedy}") from None

    def _run(
        self, batches: Iterator[Batch], held_out: Iterator[Batch], held_out_labels: Labels, last_step: int
    ) -> None:
        while self._sync.may_go_on():
            epoch_end = (len(self.state.history) + 1) * self.settings.steps_per_epoch
            if self.state.scores_start:
                self._score_start(held_out, held_out_labels)
            elif self.step >= epoch_end:
                self._finish_epoch(held_out, held_out_labels)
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
        while self.step < until and not self._sync.signal:
            batch = next(batches)
            current.data_wait_seconds += time.perf_counter() - clock
            self._network.train(batch, self.step, self._rate(self.step), self.settings.images_at(self.step))
            self.step += 1
            self._has_news = True
            if self._score(self._sync.collect()):
                current.seconds = time.perf_counter() - started
                self._show(self.step, last_step, self._status())
            if self._folder:
                self._folder.wait(block=False)
            if self._sync.save_is_due:
                break
            clock = time.perf_counter()
        self._score(self._sync.collect(everything=True))
        current.seconds = time.perf_counter() - started

    def _score(self, finished: list[Scores]) -> bool:
        for scores in finished:
            self._scored_step += 1
            if self._scored_step == 1:
                self._note_first_loss(scores.mean_loss)
            self._latest = scores + self._latest if self._latest.images < FEW_IMAGES else scores
            self._require_sane(self._latest, "loss", self._scored_step)
            self._watch.note(self._scored_step, scores.mean_loss)
            self.state.current.scores += scores
        return bool(finished)

    def _require_sane(self, scores: Scores, what: str, step: int) -> None:
        if self._watch.is_wild(scores, self.state.first_loss):
            size = f"{scores.mean_loss:.3g}, far worse than guessing," if isfinite(scores.loss) else "not finite"
            raise DivergenceError(f"the {what} is {size} at step {step:,}")

    def _validate(self, batches: Iterator[Batch], images: int) -> Scores | None:
        """None after a signal: the next run will validate."""
        validation, batch_size = Scores(), self.settings.batch_size
        for start in range(0, images, batch_size):
            self._network.infer(next(batches), min(batch_size, images - start))
            validation = sum(self._sync.collect(), validation)
            if self._sync.signal:
                return None
        return sum(self._sync.collect(everything=True), validation)

    def _score_start(self, batches: Iterator[Batch], labels: Labels) -> None:
        """The net of --init is the first `best.h5`, so that fine-tuning cannot make that worse."""
        if not (validation := self._validate(batches, len(labels))):
            return
        self.state.scores_start = False
        if isfinite(validation.loss):
            self.state.start = epoch = self._epoch(0, validation, labels)
            self._note_best(epoch.deciding_error(self.settings.balance))
            log.info("Before training: %s", _errors(epoch, self._classes).strip())
            self._has_news = True
            self._save()

    def _finish_epoch(self, batches: Iterator[Batch], labels: Labels) -> None:
        if not (validation := self._validate(batches, len(labels))):
            return
        state, number = self.state, len(self.state.history) + 1
        # Early on, batch normalisation's running averages may lag far behind a sound net.
        may_lag = self._network.model.images_together > 1 and number < self.settings.epochs
        if not (may_lag and isfinite(validation.loss)):
            self._require_sane(validation, "validation loss", self.step)

        state.history.append(epoch := self._epoch(number, validation, labels))
        state.current = EpochSoFar()
        error = epoch.deciding_error(self.settings.balance)
        state.schedule.validated(self.step, error, self._network.model.training)
        # Small sets often tie. The later epoch then wins, but not over the net of --init.
        if state.best_error is None or error < state.best_error or (error == state.best_error and state.best_step):
            self._note_best(error)
        if self._saver:
            self._saver.note_filters(epoch.epoch)
        log.info("%s", _summary(epoch, self.settings.epochs, self._classes))
        self._has_news = True
        self._save(may_wait=not self._sync.save_is_due)
        self._on_epoch(epoch)

    def _epoch(self, number: int, validation: Scores, labels: Labels) -> Epoch:
        """Epoch 0 has trained on nothing, and has zeros for that."""
        current = self.state.current
        training, seconds = (current.scores, current.seconds) if number else (Scores(images=1), inf)
        return Epoch(
            epoch=number,
            step=self.step,
            lr=self._rate(self.step - 1) if number else 0,
            train_loss=training.mean_loss,
            train_top1_error=training.top1_error,
            train_top5_error=training.top5_error,
            val_loss=validation.mean_loss,
            val_top1_error=validation.top1_error,
            val_top5_error=validation.top5_error,
            images_per_second=training.images / seconds,
            data_wait_fraction=current.data_wait_seconds / seconds,
            val_mean_class_error=mean_class_error(labels, validation.missed_labels) if self._reports_classes else None,
        )

    def _note_best(self, error: float) -> None:
        self.state.best_error, self.state.best_step = error, self.step
        if self._saver:
            self._saver.note_best(self.step, self.state)

    def _save(self, may_wait: bool = False) -> None:
        def save() -> None:
            assert self._saver and self._folder
            if self._has_news and (not may_wait or self._folder.has_time_to_save):
                self._folder.begin_save(is_paced=may_wait)
                self._saver.save(self.step, self.state)
                self._has_news, self._sync.saved_at = False, time.monotonic()

        self._network.world.from_rank_0(save)  # so that all hear if the weights have diverged

    def _restore(self, checkpoint: WeightsFile) -> None:
        assert checkpoint.state
        self._network.assign(checkpoint.weights, checkpoint.momentum)
        if checkpoint.state.loss_scale:
            self._network.loss_scale.assign(checkpoint.state.loss_scale, checkpoint.state.loss_scale_good_steps)

    def _coasts_calmly(self, batches: Iterator[Batch], checkpoint: WeightsFile) -> bool:
        """If the loss is wild even at a rate of zero, no lower rate can help."""
        self._sync.collect(everything=True)
        self._restore(checkpoint)
        for _ in range(COASTING_STEPS):
            self._network.train(next(batches), self.step, 0, self.settings.images_at(self.step))
            self.step += 1
            if self._watch.is_wild(self._sync.collect(everything=True)[0], self.state.first_loss):
                return False
        return True

    def _note_first_loss(self, loss: float) -> None:
        if not isfinite(loss):
            raise AlexNetError(
                "The loss is not finite before any update, so the rate is not the cause. "
                "Check the model's scale, weight_std, bias, lighting_std and LRN constants"
                + (", or use --precision fp32." if self.settings.precision == "fp16" else ".")
            )
        self.state.first_loss = loss

    def _rate(self, step: int) -> float:
        return self.state.schedule.at(step, self._network.model.training)

    def _status(self) -> str:
        current = self.state.current
        return (
            f"epoch {len(self.state.history) + 1}  loss {self._watch.smoothed:.3f}  "
            f"{current.scores.images / current.seconds:,.0f} images/s  "
            f"data wait {current.data_wait_seconds / current.seconds:.0%}"
        )


def _summary(epoch: Epoch, epochs: int, classes: int) -> str:
    return (
        f"epoch {epoch.epoch:>{len(str(epochs))}}/{epochs}  rate {epoch.lr:<7.2g} loss {epoch.train_loss:.3f}  "
        f"{_errors(epoch, classes)}{epoch.images_per_second:,.0f} images/s"
    )


def _errors(epoch: Epoch, classes: int) -> str:
    per_class = "" if epoch.val_mean_class_error is None else f"mean per class {epoch.val_mean_class_error:5.1%}  "
    return (
        f"validation error {epoch.val_top1_error:5.1%}{with_top5(epoch.val_top5_error, classes, '5.1%')}  {per_class}"
    )


def way_out(
    world: ProcessGroup,
    folder: RunFolder | None,
    is_sane: Callable[[WeightsFile], bool],
    rate: float,
    settings: Settings,
    recipe: TrainingSpec,
) -> str:
    """Every replica takes part, since `is_sane` trains. If only `previous.h5` is, the run goes back to it."""
    wider = ", or --precision fp32" if settings.precision == "fp16" else ""
    any_saved = False
    for name in ("last.h5", "previous.h5"):
        saved = world.from_rank_0(partial(folder.read_if_whole, name) if folder else lambda: None)
        if not (saved and saved.state):
            continue
        any_saved = True
        if is_sane(saved):
            if folder and name == "previous.h5":
                folder.go_back(saved)
            lower = min(rate / 10, saved.state.schedule.at(saved.step, recipe) or rate)
            return (
                f"The checkpoint of step {saved.step:,} is sound, and is kept. "
                f"Run the command again with a lower rate, such as --lr {lower:.2g}{wider}."
            )

    lower = min(settings.lr / 10, recipe.learning_rate, 0.1)
    if any_saved:
        return f"The saved weights are ruined too. Start anew in another --run, with --lr {lower:.2g} or less{wider}."
    return f"Nothing was saved. Run the command again with a lower rate, such as --lr {lower:.2g}{wider}."
