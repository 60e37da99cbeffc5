"""`python -m tests.gpusim ARGS...` is `alexnet-cupy ARGS...` on four simulated GPUs."""

import sys

from tests import gpusim

if __name__ == "__main__":
    machine = gpusim.install(with_nccl=True)
    machine.hardware.gpus = 4
    from alexnet_cupy.cli.main import main

    try:
        main(prog_name="alexnet-cupy")
    finally:
        if machine.faults:
            sys.exit("The simulator found faults:\n" + "\n".join(dict.fromkeys(machine.faults)))
