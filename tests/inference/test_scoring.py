import numpy as np
import pytest

from alexnet_cupy.inference.metrics import ErrorRates, top_predictions
from tests.outside_data import unpack_outside


@pytest.mark.parametrize(
    ("devkit", "published"), [("ILSVRC2010_devkit-1.0", [0.9101, 0.8003]), ("ILSVRC2012_devkit_t12", [0.9990, 0.9950])]
)
def test_the_devkits_published_errors(devkit, published, tmp_path):
    folder = unpack_outside("ilsvrc-labels.tar.xz", tmp_path) / "ilsvrc-labels" / devkit
    labels = np.loadtxt(next(folder.glob("data/*validation_ground_truth.txt")), int) - 1
    errors = ErrorRates(labels, np.loadtxt(folder / "evaluation/demo.val.pred.txt", int) - 1)
    assert [round(errors.error(top), 4) for top in (1, 5)] == published


def test_errors_by_class_and_ties():
    predictions, probabilities = top_predictions(np.array([[0.2, 0.4, 0.4], [0.5, 0.2, 0.3], [0.1, 0.2, 0.7]]), 5)
    assert (predictions.tolist(), probabilities[1].tolist()) == ([[1, 2, 0], [0, 2, 1], [2, 1, 0]], [0.5, 0.3, 0.2])
    errors = ErrorRates(np.array([2, 0, 2]), predictions)
    assert (errors.error(1), errors.error(5)) == (pytest.approx(1 / 3), 0)
    np.testing.assert_equal(errors.class_errors(1, 3), [0, np.nan, 0.5])


@pytest.mark.parametrize("count", [1, 5, 40, 41])
def test_the_predictions_are_those_of_a_stable_sort(count):
    probabilities = np.random.default_rng(0).choice([0, 0, 0.1, 0.2, 0.3, np.nan], (200, 40))
    probabilities[0] = np.nan
    assert (
        top_predictions(probabilities, count)[0].tolist() == (-probabilities).argsort(kind="stable")[:, :count].tolist()
    )


def test_but_only_they_are_sorted(monkeypatch):
    lengths, argsort = [], np.argsort
    monkeypatch.setattr(np, "argsort", lambda values, **how: lengths.append(values.shape[-1]) or argsort(values, **how))
    top_predictions(np.random.default_rng(0).random((3, 22_000)), 5)
    assert max(lengths) == 5
