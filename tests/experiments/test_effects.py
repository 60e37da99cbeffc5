import pytest
from scipy import stats

from experiments.effects import Effect, paired_difference, paired_ratio, single_difference, single_ratio


def test_the_interval_is_that_of_a_paired_t_test():
    lower, higher = [30.0, 35.0, 40.0], [31.0, 36.5, 41.2]
    effect, expected = paired_difference(lower, higher), stats.ttest_rel(higher, lower).confidence_interval(0.9)
    assert (effect.size, effect.low, effect.high) == pytest.approx((3.7 / 3, expected.low, expected.high))


def test_ratios_are_averaged_as_logarithms():
    effect = paired_ratio([10, 10, 10], [10, 20, 40])
    assert (effect.size, effect.low * effect.high) == pytest.approx((2, 4))
    assert effect.low < 1


def test_one_seed_has_the_spread_of_its_test_images_or_of_whole_epochs():
    assert str(single_difference([20], [20])) == "0.0 (-0.9 to 0.9)"  # 1.645 * sqrt(2 * 0.2 * 0.8 / 10,000)
    assert str(single_ratio([5], [41])) == "8.2 times (8.0 to 10.2)"


@pytest.mark.parametrize(
    ("effect", "published", "verdict"),
    [
        (Effect(0.5, 0.1, 0.9), 2, "reproduced"),
        (Effect(0.4, -0.1, 0.9), 2, "not reproduced"),
        (Effect(0.4, -0.1, 0.9), 0.4, "too small to tell"),
        (Effect(0.4, -0.1, 0.9), None, "too small to tell"),
        (Effect(-0.5, -0.9, -0.1), None, "not reproduced"),
        (Effect(1.5, 0.9, 2.5, is_ratio=True), 2, "too small to tell"),
        (Effect(0.7, 0.5, 0.9, is_ratio=True), None, "not reproduced"),
    ],
)
def test_verdicts(effect, published, verdict):
    assert effect.verdict(published) == verdict
