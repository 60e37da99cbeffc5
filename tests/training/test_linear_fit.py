import numpy as np
import pytest
from scipy.special import softmax

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.models.geometry import Shape
from alexnet_cupy.training import linear_fit
from alexnet_cupy.training.linear_fit import blurred, fit_last_layer
from tests.nets import assert_close


def clouds(counts, units, seed, apart=2.0):
    labels = np.repeat(np.arange(len(counts)), counts).astype(np.int32)
    return 3 + apart * np.eye(units)[labels] + np.random.default_rng(seed).normal(size=(len(labels), units)), labels


def probabilities(fit, features):
    return softmax(features @ fit.weight.T + fit.bias, axis=1)


def fitted(x, labels, classes, groups=None):
    return fit_last_layer(x, x, labels, np.arange(len(x)) if groups is None else groups, classes)


@pytest.mark.parametrize("groups", [np.arange(20), np.arange(20) % 9 * 2], ids=["alone", "in groups"])
@pytest.mark.parametrize("units", [6, 40], ids=["more images", "more units"])
def test_the_left_out_scores_are_those_of_real_fits_without_each_group(units, groups, monkeypatch):
    (x, labels), seen, calibrate = clouds([12, 5, 3], units, 0), [], linear_fit._calibrate
    tested, _ = clouds([12, 5, 3], units, 1)
    monkeypatch.setattr(linear_fit, "PENALTIES", [0.01])
    monkeypatch.setattr(linear_fit, "ROWS_AT_ONCE", 7)
    monkeypatch.setattr(linear_fit, "_calibrate", lambda *given: seen.append(given[0]) or calibrate(*given))
    fit = fit_last_layer(x, tested, labels, groups, 3)

    shares, design = 1 / (3 * np.bincount(labels)[labels]), np.column_stack([x, np.ones(20)])
    penalty = np.diag([0.01 * (shares @ (x - shares @ x) ** 2).sum()] * units + [0])

    def ridge(shares):
        return np.linalg.solve(design.T * shares @ design + penalty, design.T * shares @ np.eye(3)[labels])

    expected = np.array([np.r_[tested[i], 1] @ ridge(shares * (groups != groups[i])) for i in range(20)])
    _, sharpness, offsets = calibrate(seen[0], labels)
    assert_close(seen[0], expected, 1e-8)

    def balanced(kept):
        return kept / (3 * np.bincount(labels, kept).clip(1)[labels])

    monkeypatch.setattr(linear_fit, "ROWS_AT_ONCE", 20)
    expected = np.array([np.r_[tested[i], 1] @ ridge(balanced(groups != groups[i])) for i in range(20)])
    assert_close(fit_last_layer(x, tested, labels, groups, 3).left_out, sharpness * expected + offsets, 1e-8)
    assert_close(fit.weight, sharpness * ridge(shares)[:-1].T, 1e-6)


def test_duplicates_change_neither_the_penalty_nor_the_predictions():
    x, labels = clouds([20, 20, 20], 100, 0)
    once, thrice = fitted(x, labels, 3), fitted(np.tile(x, (3, 1)), np.tile(labels, 3), 3, np.arange(180) % 60)
    assert thrice.penalty == once.penalty
    assert np.array_equal(thrice.left_out.argmax(axis=1), np.tile(once.left_out.argmax(axis=1), 3))


def test_a_class_that_is_one_group_has_no_left_out_score():
    x, labels = clouds([4, 4, 3], 20, 0, apart=20)
    assert np.isnan(fitted(x, labels, 3, np.arange(11).clip(max=8)).left_out[:, 0]).tolist() == (labels == 2).tolist()


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_scale_of_the_features_does_not_matter(scale):
    x, labels = clouds([10, 10, 10], 50, 0)
    found, expected = (probabilities(fitted(factor * x, labels, 3), factor * x) for factor in (scale, 1))
    assert_close(found, expected, 1e-4)


def test_rare_classes_do_as_well_as_common_ones_and_the_probabilities_are_honest():
    fit, (x, labels) = fitted(*clouds([600, 100, 20], 200, 0, apart=3), 3), clouds([1000] * 3, 200, 1, apart=3)
    found = probabilities(fit, x)
    recalls = (found.argmax(axis=1) == labels).reshape(3, -1).mean(axis=1)
    assert recalls.min() > 0.7
    assert found.max(axis=1).mean() == pytest.approx(recalls.mean(), abs=0.05)


@pytest.mark.parametrize("counts", [[1, 1, 1], [5, 1, 1], [5, 3, 1], [2, 2, 2], [4, 0, 4]], ids=str)
def test_very_few_images(counts):
    x, labels = clouds(counts, 20, 0, apart=20)
    assert np.array_equal(probabilities(fitted(x, labels, 3), x).argmax(axis=1), labels)


@pytest.mark.parametrize("value", [0, 0.1])
def test_features_that_say_nothing_are_refused(value):
    with pytest.raises(AlexNetError, match="the same features"):
        fitted(np.full((6, 4), float(value)), np.int32([0, 0, 0, 1, 1, 1]), 2)


def test_the_blur_is_its_own_transpose_and_keeps_to_its_channel():
    blur = blurred(np.eye(24), Shape(3, 4, 2))
    assert_close(blur, blur.T, 1e-12)
    assert (blur[:12, :12].all(), blur[:12, 12:].any()) == (True, False)
    assert_close(blurred(np.eye(5), Shape(1, 1, 5)), np.eye(5), 1e-12)
