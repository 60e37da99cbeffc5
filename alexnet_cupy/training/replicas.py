"""Data parallelism: how the replicas are started (by `mpiexec`, `srun` or `train`), and which GPUs each takes."""

import logging
import os
import shutil
import socket
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import distributions
from signal import Signals
from typing import NoReturn

from alexnet_cupy import system
from alexnet_cupy.backends.devices import NoGpuError, choose_devices, count_gpus, require_gpus
from alexnet_cupy.backends.interface import Device
from alexnet_cupy.backends.process_group import SINGLE_PROCESS, ProcessGroup
from alexnet_cupy.config import DeviceOptions
from alexnet_cupy.console import log
from alexnet_cupy.errors import AlexNetError, install_advice, requiring_extra


def count_ranks() -> int:
    """Reads the number of ranks from the launcher's variables, since MPI is optional and slow to start."""
    announced = int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 0)
    return announced or (_slurm_tasks() if "PMIX_RANK" in os.environ else 1)


def _slurm_tasks() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1)


@contextmanager
def init_process_group() -> Iterator[ProcessGroup]:
    if (tasks := count_ranks()) == 1:
        if (started := _slurm_tasks()) > 1 and not os.environ.keys() & {"PMI_SIZE", "OMPI_COMM_WORLD_SIZE"}:
            log.warning("srun started %d tasks without MPI, so this one trains alone. Give it --mpi=pmi2.", started)
        yield SINGLE_PROCESS
        return

    # MPICH aborts at the sight of PMIx, if it has another launcher or is the wheel, which is built without.
    if "PMI_SIZE" in os.environ or any(distributions(name="mpich")):
        for name in [name for name in os.environ if name.startswith("PMIX_")]:
            del os.environ[name]
    with requiring_extra("mpi", "Training in replicas"):
        from alexnet_cupy.training.mpi import MpiProcessGroup, abort_on_failure
    if (world := MpiProcessGroup()).size != tasks:
        raise AlexNetError(
            f"{tasks} processes were started, but MPI sees {world.size}: the launcher belongs to another MPI. "
            "Use the mpiexec of this Python environment, or srun --mpi=pmi2."
        )
    level = log.level
    log.setLevel(logging.ERROR if world.rank else level)
    try:
        with abort_on_failure(world):
            yield world
    finally:
        log.setLevel(level)


def restart_as_replicas(count: int, signal: Signals | None) -> NoReturn:
    """This process becomes `mpiexec`, which runs the same command and passes signals on to it."""
    if signal:  # the replicas would never hear of it
        raise SystemExit(128 + signal)
    with requiring_extra("mpi", f"Training in {count} replicas"):
        import_module("mpi4py")
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if not mpiexec:
        raise AlexNetError(f"Training in {count} replicas needs mpiexec. {install_advice('mpi')}")
    command = [mpiexec, "-n", str(count), sys.executable, *sys.orig_argv[1:]]
    os.execve(mpiexec, command, os.environ | {"HYDRA_LAUNCHER": "fork"})  # on this machine, even under SLURM


def count_replicas(options: DeviceOptions, count_columns: Callable[[], int]) -> int:
    """Returns how many replicas `--gpus` asks for, when no launcher has started any."""
    gpus, gpus_each = options.gpu_ids, options.gpus_per_replica
    if options.cpu or len(gpus) <= 1:
        return 1
    _require_columns(gpus_each, columns := count_columns())
    gpus_each = gpus_each or columns
    if len(gpus) <= gpus_each:
        return 1
    if len(gpus) % gpus_each:
        raise AlexNetError(f"{len(gpus)} GPUs do not make pairs. Give an even number, or --gpus-per-replica 1.")
    if not system.HAS_MPI:
        raise AlexNetError(
            f"Replicas need MPI, and so Linux or WSL. For this model, give {gpus_each} GPU(s) in --gpus."
        )
    require_gpus(gpus)
    return len(gpus) // gpus_each


def assign_devices(world: ProcessGroup, options: DeviceOptions, columns: int) -> list[Device]:
    """Divides the GPUs in order among the ranks that see them: one for each column, if there are enough."""
    gpus, gpus_each = options.gpu_ids, options.gpus_per_replica
    _require_columns(gpus_each, columns)
    ids = [] if options.cpu else _usable(gpus)
    visible = world.gather((socket.gethostname(), _bus_ids(ids)))
    own: Sequence[int] = gpus
    if any(cards for _, cards in visible):
        sharing = [visible.count(seen) for seen in visible]
        per_rank = min(len(cards) // count for (_, cards), count in zip(visible, sharing, strict=True))
        gpus_each = gpus_each or max(min(columns, per_rank), 1)
        if per_rank < gpus_each:
            raise AlexNetError(
                f"Each replica takes {gpus_each} GPU(s), and some machine has {per_rank} for each of its ranks. "
                "Start fewer ranks there, or give --cpu."
            )
        first = visible[: world.rank].count(visible[world.rank]) * gpus_each
        own = ids[first : first + gpus_each]
        _require_distinct(world.gather((socket.gethostname(), _bus_ids(own))))
        if idle := ids[sharing[world.rank] * gpus_each :]:
            log.warning("No rank takes GPU %s. Start more ranks.", ", ".join(map(str, idle)))

    devices = choose_devices(own, options.cpu, options.precision)
    if len(precisions := set(world.gather(devices[0].precision))) > 1:
        raise AlexNetError(f"The cards default to {' and '.join(sorted(precisions))}. Choose one with --precision.")
    return devices


def _require_columns(gpus_each: int | None, columns: int) -> None:
    if gpus_each and gpus_each > columns:
        raise AlexNetError("The model has one column, so a replica takes one GPU. Drop --gpus-per-replica.")


def _usable(gpus: Sequence[int]) -> list[int]:
    if gpus:
        require_gpus(gpus)
        return list(gpus)
    try:
        return list(range(count_gpus()))
    except NoGpuError:
        return []


def _bus_ids(ids: Sequence[int]) -> list[str]:
    """Identifies GPUs by their PCI address, since a scheduler may number every rank's GPUs 0 and 1."""
    if not ids:
        return []
    from alexnet_cupy.backends.cuda.device import bus_id

    return [bus_id(number) for number in ids]


def _require_distinct(replicas: Sequence[tuple[str, list[str]]]) -> None:
    """NCCL may hang if a card holds two ranks, even of different communicators."""
    cards = [(host, card) for host, own in replicas for card in own]
    if shared := [card for card in cards if cards.count(card) > 1]:
        host, card = shared[0]
        raise AlexNetError(f"The GPU at {card} on {host} would be used twice. Among replicas, give each card once.")
