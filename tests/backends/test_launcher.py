import numpy as np
import pytest

from alexnet_cupy.backends.devices import choose_devices


@pytest.fixture
def launch(machine):
    first, second = choose_devices([0, 1], precision="fp32")
    good = {"threads": 4, "gradient": first.zeros((4, 8)), "flag": first.zeros((1,), np.int32)}

    def launch(grid=(1,), **changes):
        arguments = [value for value in (good | changes).values() if value is not ...]
        first.main.launch("loss_scale.cu:flag_overflow", {"Part": first.dtype, "PACK": 8}, grid, (32,), *arguments)

    launch()
    assert machine.launches["flag_overflow"] == 1
    return launch, first, second


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda here, there: {"flag": ...}, "takes 3 arguments, not 2"),
        (lambda here, there: {"threads": 4.0}, "threads must be a number that fits uint32"),
        (lambda here, there: {"gradient": np.zeros(32, np.float32)}, "must be a CuPy array"),
        (lambda here, there: {"gradient": here.zeros((32,), np.float16)}, "must be float32, not float16"),
        (lambda here, there: {"gradient": here.zeros((8, 4)).T}, "must be contiguous"),
        (lambda here, there: {"gradient": there.zeros((32,))}, "is on GPU 1, not 0"),
        (lambda here, there: {"grid": (0,)}, "no threads"),
        (lambda here, there: {"threads": -1}, "out of bounds"),
    ],
)
def test_refusals(launch, changes, message):
    launch, *devices = launch
    with pytest.raises((TypeError, ValueError, OverflowError), match=message):
        launch(**changes(*devices))


def test_text_cannot_become_kernel_source(machine):
    from alexnet_cupy.backends.cuda.launcher import specialise

    with pytest.raises(ValueError, match="invalid literal"):
        specialise("flip.cu", {"PACK": "8; evil()"})
