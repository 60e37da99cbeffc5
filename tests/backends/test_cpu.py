"""The CPU backend's threads, its start-up, and what a short batch costs."""

import multiprocessing
import os
import subprocess
import sys
from threading import Barrier, current_thread

import pytest
from PIL import Image

from alexnet_cupy.backends.cpu import cores
from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.models.reading import read_model
from tests.commands import ROOT, train_words
from tests.nets import CLASSES, TINY, assert_close, build, logits, random_batch, save_random_weights, train
from tests.zoo import ZOO

several_cores = pytest.mark.skipif(cores.CORES < 2, reason="needs two cores")
PRESETS = {name: read_model(name) for name in ("mini", "mini-modern")}


@pytest.mark.parametrize("count", [0, 1, 2, 7, 64, 1001])
@pytest.mark.parametrize("values_each", [1, 999, 10**6])
def test_pieces_cover_every_item_once(count, values_each):
    done = []
    cores.in_pieces(lambda piece: done.extend(range(piece.start, piece.stop)), count, values_each)
    assert sorted(done) == list(range(count))


def on_two_threads(work):
    meeting = Barrier(2, timeout=60)
    cores.in_parallel(lambda piece: (meeting.wait(), work()), [slice(1), slice(1, 2)])


@several_cores
def test_a_helpers_error_reaches_the_caller():
    caller = current_thread()
    with pytest.raises(ZeroDivisionError):
        on_two_threads(lambda: 1 / (current_thread() is caller))


@several_cores
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_helpers_of_its_own():
    on_two_threads(int)
    child = multiprocessing.get_context("fork").Process(target=on_two_threads, args=[int], daemon=True)
    child.start()
    child.join(90)
    assert child.exitcode == 0


@pytest.mark.parametrize("name", PRESETS)
def test_a_run_repeats_and_resumes_bit_for_bit_however_its_loops_are_shared_out(name, monkeypatch):
    model = PRESETS[name]

    def run(steps, weights=None, momentum=None):
        network = build(model, [CpuDevice()], 16)
        network.assign(weights or {}, momentum)
        for step in steps:
            train(network, random_batch(model, CLASSES, 16 - step, step), step)
        return network.read(), network.read("velocity")

    expected, halfway = run(range(4))[0], run(range(2))
    monkeypatch.setattr(cores, "VALUES_WORTH_A_THREAD", 1)
    assert_close(run(range(2, 4), *halfway)[0], expected, 0)


@pytest.mark.parametrize("model", [*ZOO.values(), *PRESETS.values()], ids=lambda model: model.name)
def test_inference_leaves_out_the_padding_of_a_short_batch(model):
    network, batch = build(model, [CpuDevice()], 5, learning=False), random_batch(model, CLASSES, 2)
    outputs = [network.loss.probabilities, *(layer.output.value for layer in network.layers[:-1])]
    outputs += [network.input_stage.images[0].value, *(layer.product.value for layer in network.weighted)]
    for array in outputs:
        array[2:] = 7
    assert_close(logits(network, batch), logits(build(model, [CpuDevice()], 2), batch), 0)
    assert all((array[2:] == 7).all() for array in outputs)


def python(
    program,
    *words,
):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-c", program, *map(str, words)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


COMMAND = """
import sys
{}
from alexnet_cupy.cli.main import main
main(sys.argv[1:], standalone_mode=False)
print("imported:", *(name for name in ("numba", "scipy.spatial", "matplotlib") if name in sys.modules))
"""


def test_predict_imports_nothing_slow_once_its_loops_are_compiled(tmp_path):
    save_random_weights(tmp_path / "net.h5", PRESETS["mini"])
    Image.new("RGB", (70, 70)).save(tmp_path / "photo.png")
    words = ("predict", tmp_path / "photo.png", "--weights", tmp_path / "net.h5", "--cpu")
    first, second = (python(COMMAND.format(""), *words).stdout.splitlines() for _ in range(2))
    assert (second[:-1], second[-1]) == (first[:-1], "imported: numba")


def test_a_gpu_run_does_without_numba(tiny_set, tmp_path, machine):
    save_random_weights(tmp_path / "net.h5", TINY)
    words = ("--gpus", 0, "--init", tmp_path / "net.h5", "--steps", 1, "--loader", "dali", "--no-cache")
    program = COMMAND.format("from tests import gpusim; gpusim.install()")
    imported = python(program, *train_words(tiny_set, tmp_path / "run", *words)).stdout.splitlines()[-1]
    assert (imported.startswith("imported:"), "numba" in imported) == (True, False)
