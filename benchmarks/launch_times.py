"""Each kernel and product of a step on GPU 0, between CUDA events: `python -m benchmarks.launch_times`.

They run in the step's order, on one stream, so each finds in L2 what it would. Prints one JSON list.
"""

import argparse
import json
from itertools import pairwise
from statistics import median
from unittest import mock

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.checks import speed
from alexnet_cupy.models.reading import read_model
from alexnet_cupy.network.network import Network

ROUNDS = 9
STEPS_IN_FRONT = 10  # which keep the card busy while Python queues the launches, so that it never waits between two


def time_launches(network: Network) -> list[tuple[str, float]]:
    """Names and median microseconds, each with one event. The first has nothing else, so it shows an event's cost."""
    (device,), batch = network.devices, speed.resident_batch(network)
    network.train(batch, step=0, lr=0)
    network.collect(everything=True)
    stream, whole_step = device.main, device.compile(network.step.train)

    def one_round() -> list[tuple[str, float]]:
        marks = []

        def mark(name: str) -> None:
            marks.append((name, event := stream.event(timed=True)))
            event.record()

        def launch(kernel, *arguments, launch=stream.launch) -> None:
            launch(kernel, *arguments)
            mark(kernel.partition(":")[2])

        def matmul(*arguments, matmul=stream.matmul) -> None:
            matmul(*arguments)
            mark("gemm")

        for _ in range(STEPS_IN_FRONT):
            whole_step()
        with mock.patch.multiple(stream, launch=launch, matmul=matmul), mock.patch.object(device, "side", stream):
            mark("start")
            mark("nothing")
            network.input_stage.load(batch)
            network.step.train()
        marks[-1][1].synchronize()
        return [(name, 1e6 * end.seconds_since(start)) for (_, start), (name, end) in pairwise(marks)]

    rounds = [one_round() for _ in range(ROUNDS)]
    return [(same[0][0], median(time for _, time in same)) for same in zip(*rounds, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="alexnet")
    model = read_model(parser.parse_args().model)
    print(json.dumps(time_launches(speed.bench_network(model, choose_devices([0]), model.training.batch_size))))
