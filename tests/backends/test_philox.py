import numpy as np
import pytest

from alexnet_cupy.backends.philox import normal, philox


@pytest.mark.parametrize(
    ("key", "counter", "words"),
    [  # the known answers of the authors' Random123 library
        ((0, 0), (0, 0, 0, 0), "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 4, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            (0xA4093822, 0x299F31D0),
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_known_answers(key, counter, words):
    assert " ".join(f"{word:08x}" for word in philox(key, *counter)) == words


def test_normal_numbers_are_standard_and_independent():
    numbers = normal(philox((1, 2), np.arange(100_000), 0, 0, 0))
    assert np.abs(numbers.mean(axis=0)).max() < 0.01
    assert np.abs(np.cov(numbers.T) - np.eye(4)).max() < 0.02
