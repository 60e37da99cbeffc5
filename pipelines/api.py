"""`alexnet_cupy.train`: the command, from inside someone else's program."""

import logging
import os
from collections.abc import Callable, Sequence
from signal import SIGINT, Signals, raise_signal
from typing import Any

from alexnet_cupy.api import Model, load
from alexnet_cupy.checkpoint.state import Epoch
from alexnet_cupy.checkpoint.weights_file import default_weights_path
from alexnet_cupy.console import notes_shown
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.jobs import train as job
from alexnet_cupy.pipelines.jobs.keywords import read_keywords
from alexnet_cupy.training.signals import FROM_THE_START, Interruption

log = logging.getLogger(__name__)


def train(
    data: str | os.PathLike[str] = "prepared",
    *,
    run: str | os.PathLike[str] = "run",
    model: str | os.PathLike[str] | None = None,
    init: str | os.PathLike[str] | None = None,
    freeze: str | None = None,
    gpus: int | Sequence[int] = (),
    cpu: bool = False,
    batch_size: int | None = None,
    gpus_per_replica: int | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    schedule: str | None = None,
    warmup: int | None = None,
    balance: bool | None = None,
    seed: int = 0,
    steps: int | None = None,
    without: str | Sequence[str] = (),
    activation: str | None = None,
    tensorboard: bool = False,
    precision: str | None = None,
    loader: str | None = None,
    workers: int | None = None,
    hw_decoder_load: float = 0.65,
    no_cache: bool = False,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
) -> Model:
    """Train a network, or continue the run in `run`, and return the model of its best epoch.

    `data` is a prepared set or a folder of photos. The keywords are the flags of `alexnet-cupy train`.
    `on_epoch` gets each new line of `metrics.jsonl` as a dict.

    An interrupt, or an exception from `on_epoch`, first saves the run and then goes on to the caller.
    The same call continues.
    """
    request, placement, feed = read_keywords(locals())
    listener = _Listener(on_epoch, interruption := Interruption(respected=list(Signals)))
    caller = job.Caller(_report, interruption, listener.tell, owns_process=False)
    try:
        with notes_shown(), interruption.by(FROM_THE_START):
            outcome = job.train(request, placement, feed, caller)
    except MemoryError as error:
        raise AlexNetError(f"Out of memory ({error}). Lower batch_size or choose a smaller model.") from error
    except OSError as error:
        raise AlexNetError(str(error)) from error
    finally:
        if listener.error:
            raise listener.error
        if interruption.signal:
            raise_signal(interruption.signal)  # now for the caller's own handler, which is back in place
    return load(default_weights_path(outcome.run), "cpu" if outcome.gpu_id is None else outcome.gpu_id)


class _Listener:
    """Holds back what `on_epoch` raises, and stops the run as Ctrl-C would."""

    def __init__(self, on_epoch: Callable[[dict[str, Any]], object] | None, interruption: Interruption) -> None:
        self._on_epoch, self._interruption = on_epoch, interruption
        self.error: BaseException | None = None

    def tell(self, epoch: Epoch) -> None:
        try:
            if self._on_epoch:
                self._on_epoch(epoch.model_dump())
        except BaseException as error:
            self.error, self._interruption.signal = error, SIGINT


def _report(outcome: job.Outcome) -> None:
    if outcome.signal:
        log.info("Stopped, and saved. The same call continues.")
    for line in outcome.describe():
        log.info("%s", line)
