"""A small form of each row of the benchmark. The labels are arbitrary, so any error below chance is a leak."""

import pytest

from benchmarks import intervals
from tests.nets import TINY, save_random_weights
from tests.pipelines.photos import encode, scene, write_tree


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intervals")
    save_random_weights(folder / "net.h5", TINY, 3)
    return write_tree(folder, {f"photos/{n % 4}/{n}.jpg": encode(scene(n)) for n in range(4 * 80)})


@pytest.mark.parametrize("kind", intervals.KINDS)
def test_the_printed_interval_holds_chance(kind, folder, monkeypatch):
    monkeypatch.setattr(intervals, "FRESH", 40)
    _, low, high, _ = intervals.measure(kind, intervals.Sample(folder / "photos", str(folder / "net.h5"), seed=0))
    assert low <= (50 if kind.startswith("best") else 75) <= high
    assert high - low < (100 if kind in ("best-of-4", "saved-again") else 60)
