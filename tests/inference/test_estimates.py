import numpy as np
import pytest
from scipy.stats import binomtest

from alexnet_cupy.inference.estimates import Estimate, Lead, Outcomes


def outcomes(misses, labels=None, groups=None):
    rows = np.arange(len(misses))
    labels = rows % 2 if labels is None else np.array(labels)
    return Outcomes(labels, (labels + misses)[:, None], 3, rows if groups is None else groups, rows)


@pytest.mark.parametrize(("wrong", "photos"), [(0, 4), (1, 18), (5, 5), (9000, 20000)])
def test_unrelated_photos_have_the_exact_binomial_interval(wrong, photos):
    estimate = outcomes(np.arange(photos) < wrong).errors.by_image
    assert estimate.interval == pytest.approx(tuple(binomtest(wrong, photos).proportion_ci()))


def test_the_words():
    assert str(Estimate(1 / 18, 18, 18)) == "5.6% on 18 photos (95% interval 0% to 27%)"
    assert str(Estimate(0.45, 20000, 20000)) == "45.00% on 20,000 photos (95% interval 44.3% to 45.7%)"
    assert "no interval" in str(Estimate(0.5))


def test_a_group_counts_as_one_photo_and_a_rare_class_widens_the_mean_per_class():
    grouped = outcomes(np.arange(60) < 12, groups=np.arange(60) // 6).errors.by_image
    assert (grouped.images, grouped.interval) == (60, pytest.approx(tuple(binomtest(2, 10).proportion_ci())))
    uneven = outcomes(np.arange(1005) % 5 == 0, [0] * 1000 + [1] * 5).errors
    assert (uneven.by_class.error, uneven.by_class.independent) == pytest.approx((0.2, 4 / (1 / 1000 + 1 / 5)))


def test_the_best_of_thirty_equal_epochs_needs_the_wider_interval():
    lowest = np.random.default_rng(0).binomial(40, 0.5, (200, 30)).min(axis=1) / 40
    held = [np.mean([Estimate(error, 40, 40, n).interval[1] >= 0.5 for error in lowest]) for n in (1, 30)]
    assert held[0] < 0.6 < 0.95 < held[1]


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (5, 0), (6, 0), (12, 4), (13, 3), (60, 40), (62, 38)])
def test_a_lead_is_real_when_the_exact_sign_test_says_so(gained, lost):
    rows = np.arange(500)
    lead = Lead.paired(outcomes(rows < lost), outcomes(rows >= 500 - gained), by_class=False)
    assert lead.is_real == bool(gained and binomtest(gained, gained + lost).pvalue < 0.05)


def test_so_many_photos_do_show_the_lead_four_times_in_five():
    rows, random = np.arange(100), np.random.default_rng(0)
    first, second = rows < 5, rows >= 90
    needed = Lead.paired(outcomes(first), outcomes(second), False).photos_to_show(0.05, 100)
    draws = random.integers(0, 100, (300, needed))
    shown = [Lead.paired(outcomes(first[draw]), outcomes(second[draw]), False).is_real for draw in draws]
    assert 0.75 < np.mean(shown) < 0.88
