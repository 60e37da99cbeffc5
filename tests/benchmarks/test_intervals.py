"""A small form of each row of the benchmark. The labels are arbitrary, so any error below chance is a leak."""

import pytest

from alexnet_cupy.checkpoint.weights_file import read_weights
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


@pytest.mark.parametrize("kind", ["val-mirrors-train", "wnids"])
def test_the_originals_of_the_validation_photos_are_not_learnt(kind, folder, tmp_path, monkeypatch):
    """So small a net gains too little from them for its error to show it."""
    monkeypatch.setattr(intervals, "FRESH", 4)
    monkeypatch.chdir(tmp_path)
    intervals.KINDS[kind](intervals.Sample(folder / "photos", str(folder / "net.h5"), seed=0))
    assert read_weights(tmp_path / "run/best.h5").adaptation.train_images == 4 * 16 // 2
