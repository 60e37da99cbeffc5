"""How replicas come to be: started by `mpiexec` or `srun`, or by `train` calling `mpiexec` itself."""

import logging
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import distributions
from signal import Signals
from typing import NoReturn

from alexnet_cupy.backends.team import ALONE, Team
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.extras import install_advice, needing

log = logging.getLogger(__name__)


def count_ranks() -> int:
    """Starting MPI is slow and optional, so the launchers' variables decide whether to."""
    announced = int(os.environ.get("PMI_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 0)
    return announced or (_slurm_tasks() if "PMIX_RANK" in os.environ else 1)


def _slurm_tasks() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1)


@contextmanager
def join_team() -> Iterator[Team]:
    if (tasks := count_ranks()) == 1:
        if (started := _slurm_tasks()) > 1 and not os.environ.keys() & {"PMI_SIZE", "OMPI_COMM_WORLD_SIZE"}:
            log.warning("srun started %d tasks without MPI, so this one trains alone. Give it --mpi=pmi2.", started)
        yield ALONE
        return

    # MPICH aborts at the sight of PMIx, if it has another launcher or is the wheel, which is built without.
    if "PMI_SIZE" in os.environ or any(distributions(name="mpich")):
        for name in [name for name in os.environ if name.startswith("PMIX_")]:
            del os.environ[name]
    with needing("mpi", "Training in replicas"):
        from alexnet_cupy.replicas.faults import ending_together
        from alexnet_cupy.replicas.mpi_team import MpiTeam
    if (team := MpiTeam()).size != tasks:
        raise AlexNetError(
            f"{tasks} processes were started, but MPI sees {team.size}: the launcher belongs to another MPI. "
            "Use the mpiexec of this Python environment, or srun --mpi=pmi2."
        )
    logger = logging.getLogger("alexnet_cupy")
    level = logger.level
    logger.setLevel(logging.ERROR if team.rank else level)
    try:
        with ending_together(team):
            yield team
    finally:
        logger.setLevel(level)


def restart_as_replicas(count: int, noted: Signals | None) -> NoReturn:
    """This process becomes `mpiexec`, which runs the same command and passes signals on to it."""
    if noted:  # the replicas would never hear of it
        raise SystemExit(128 + noted)
    with needing("mpi", f"Training in {count} replicas"):
        import_module("mpi4py")
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if not mpiexec:
        raise AlexNetError(f"Training in {count} replicas needs mpiexec. {install_advice('mpi')}")
    command = [mpiexec, "-n", str(count), sys.executable, *sys.orig_argv[1:]]
    os.execve(mpiexec, command, os.environ | {"HYDRA_LAUNCHER": "fork"})  # on this machine, even under SLURM
