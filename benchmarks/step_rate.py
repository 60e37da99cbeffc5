"""The product's step alone: `python -m benchmarks.step_rate [GPU_ID...]`, on the CPU without ids.

Prints images per second as JSON, and the process's peak memory on standard error.
"""

import argparse
import json
import os
import resource
import sys

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.checks import speed
from alexnet_cupy.models.reading import read_model
from benchmarks.runner import cpu_seconds

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpus", type=int, nargs="*")
    parser.add_argument("--model", default="alexnet")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--one-core", action="store_true")
    flags = parser.parse_args()
    if flags.one_core:  # before the CPU backend is imported, and counts the cores
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    devices = choose_devices(flags.gpus, cpu=not flags.gpus)
    network = speed.bench_network(read_model(flags.model), devices, flags.batch_size)
    if flags.gpus:
        seconds = speed.step_seconds(network)
    else:
        batch = speed.resident_batch(network)
        seconds = cpu_seconds(lambda: (network.train(batch, 0, speed.LEARNING_RATE), network.collect()))
    print(json.dumps(flags.batch_size / seconds))
    print(f"peak host memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB", file=sys.stderr)
