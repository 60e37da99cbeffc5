"""Records a step and replays it as CUDA graphs, so that the host makes a few calls per step instead of hundreds."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from alexnet_cupy.console import log


@dataclass(frozen=True, eq=False)
class StreamHandle:
    """A CuPy stream and its CuPy device. `owner` distinguishes two `Device` objects that share one GPU."""

    owner: object
    gpu: Any
    stream: Any


class Call(NamedTuple):
    handle: StreamHandle
    run: Callable[[], object]
    """Must be called with the handle's GPU current. A kernel launch also needs the handle's stream to be current."""
    crosses_streams: bool = False
    """True for an event or a copy, which may involve another stream or device."""
    capturable: bool = True
    """False for collectives: launching a graph with one in it may block before the other GPU's graph is launched."""


_tape: ContextVar[list[Call] | None] = ContextVar("tape", default=None)


def submit(call: Call) -> None:
    """Runs the call now, or records it if a step is being compiled."""
    if (tape := _tape.get()) is not None:
        tape.append(call)
    elif call.crosses_streams:  # it names its stream, and making that current too would slow every batch
        with call.handle.gpu:
            call.run()
    else:
        with call.handle.gpu, call.handle.stream:
            call.run()


def compile_calls(work: Callable[[], None], origin: StreamHandle) -> Callable[[], None]:
    """Records the calls that `work` makes, and returns a function that replays them.

    Recording comes before graph capture, so that every kernel is compiled and loaded when the capture begins.
    """
    tape: list[Call] = []
    token = _tape.set(tape)
    try:
        work()
    finally:
        _tape.reset(token)
    try:
        if all(call.capturable and call.handle.owner is origin.owner for call in tape):
            return _replay(origin, [_capture(origin, tape)])
        return _replay(origin, list(_graphs_between_crossings(tape)))
    except RuntimeError as error:  # if the calls themselves are at fault, they will raise again when run
        log.warning(
            f"Capturing a CUDA graph failed ({error}), so its calls will be made one by one, which is slower. "
            "The usual cause is another thread using the GPU at that moment."
        )
        return partial(_run, tape)


def _graphs_between_crossings(tape: Sequence[Call]) -> Iterator[Call]:
    """Captures each stream's consecutive kernels as a graph, and leaves events, copies and collectives as calls."""
    pending: dict[StreamHandle, list[Call]] = {}
    for call in tape:
        if not call.crosses_streams:
            pending.setdefault(call.handle, []).append(call)
            continue
        if call.handle in pending:
            yield _capture(call.handle, pending.pop(call.handle))
        yield call
    for handle, calls in pending.items():
        yield _capture(handle, calls)


def _capture(origin: StreamHandle, calls: Sequence[Call]) -> Call:
    with origin.gpu, _no_garbage_collection():
        origin.stream.begin_capture()
        try:
            _run(calls)
        finally:
            graph = origin.stream.end_capture()
    return Call(origin, partial(graph.launch, origin.stream))


def _replay(origin: StreamHandle, calls: Sequence[Call]) -> Callable[[], None]:
    """Returns a function that runs the calls. Each call names its stream, so only the current GPU has to be set."""
    runs: list[Callable[[], object]] = []
    current = origin.gpu
    for call in calls:
        if call.handle.gpu != current:
            current = call.handle.gpu
            runs.append(current.use)
        runs.append(call.run)

    def replay() -> None:
        with origin.gpu:
            for run in runs:
                run()

    return replay


def _run(calls: Sequence[Call]) -> None:
    for handle, run in groupby(calls, key=lambda call: call.handle):
        with handle.gpu, handle.stream:
            for call in run:
                call.run()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing an unreachable array would synchronise the device, and so invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
