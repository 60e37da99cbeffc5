"""`alexnet_cupy.train`: the `train` command as a Python function."""

import inspect
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from signal import SIGINT, Signals, raise_signal
from typing import Any, ParamSpec

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from alexnet_cupy.checkpoint.run_folder import RunFolder
from alexnet_cupy.checkpoint.state import Epoch
from alexnet_cupy.config import TrainConfig
from alexnet_cupy.console import log, log_shown
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.jobs import train as job
from alexnet_cupy.pipelines.model import Model, load
from alexnet_cupy.training.signals import FROM_THE_START, Interruption

Fields = ParamSpec("Fields")


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass(kw_only=True)
class Arguments(TrainConfig):
    on_epoch: Callable[[dict[str, Any]], object] | None = None

    def validated(self) -> "Arguments":
        try:
            return TypeAdapter(Arguments).validate_python(vars(self))
        except ValidationError as error:
            problem = error.errors()[0]
            name, wanted = str(problem["loc"][0]), problem["msg"].replace("Input", "It", 1)
            if problem["loc"][1:] == ("str",):
                wanted = "It should be a path"
            raise AlexNetError(f"{name} is {reprlib.repr(getattr(self, name))}. {wanted}.") from None


def _with_parameters_of(
    build: Callable[Fields, Arguments],
) -> Callable[[Callable[[Arguments], Model]], Callable[Fields, Model]]:
    """Turns the dataclass's fields into a function's parameters, for callers, `help()` and type checkers."""

    def decorate(function: Callable[[Arguments], Model]) -> Callable[Fields, Model]:
        @wraps(function)
        def call(*positional: Fields.args, **keywords: Fields.kwargs) -> Model:
            return function(build(*positional, **keywords).validated())

        call.__signature__ = inspect.signature(build).replace(return_annotation=Model)  # type: ignore[attr-defined]
        return call

    return decorate


@_with_parameters_of(Arguments)
def train(arguments: Arguments) -> Model:
    """Train a network, or continue the run in `run`, and return the model of its best epoch.

    `data` is a prepared set or a folder of photos. The keywords are the flags of `alexnet-cupy train`.
    `on_epoch` gets each new line of `metrics.jsonl` as a dict.

    After an interrupt, or an exception from `on_epoch`, the run is saved before the caller gets it.
    The same call then continues the run.
    """
    interruption, callback_errors = Interruption(respected=list(Signals)), list[BaseException]()

    def on_epoch(epoch: Epoch) -> None:
        try:
            if arguments.on_epoch:
                arguments.on_epoch(epoch.model_dump(exclude_none=True))
        except BaseException as error:  # it is held back, and the run stops as after Ctrl-C
            callback_errors.append(error)
            interruption.signal = SIGINT

    try:
        with log_shown(), interruption.by(FROM_THE_START):
            caller = job.Caller(interruption, _report, on_epoch if arguments.on_epoch else None, owns_process=False)
            outcome = job.train(arguments, caller)
    except MemoryError as error:
        raise AlexNetError(f"Out of memory ({error}). Lower batch_size or choose a smaller model.") from error
    except OSError as error:
        raise AlexNetError(str(error)) from error
    finally:
        if callback_errors:
            raise callback_errors[0]
        if interruption.signal:
            raise_signal(interruption.signal)  # now for the caller's own handler, which is back in place
    return load(RunFolder(outcome.run).weights(), "cpu" if outcome.gpu_id is None else outcome.gpu_id)


def _report(outcome: job.Outcome) -> None:
    if outcome.signal:
        log.info("Stopped, and saved. The same call continues.")
    for line in outcome.summary:
        log.info("%s", line)
