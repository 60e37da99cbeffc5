import pytest
from hypothesis import given
from hypothesis import strategies as st

from alexnet_cupy.checkpoint.state import LrSchedule
from alexnet_cupy.models.reading import read_model

RECIPE = read_model("alexnet").training


def test_the_authors_drops_fall_after_epochs_25_51_and_79():
    schedule = LrSchedule.start(RECIPE, "steps", 0.01, 90 * 10_010)
    for epoch, rate in ((25, 1e-2), (51, 1e-3), (79, 1e-4)):
        assert schedule.at(epoch * 10_010 - 1, RECIPE) == pytest.approx(rate)
        assert schedule.at(epoch * 10_010, RECIPE) == pytest.approx(rate / 10)
    assert LrSchedule.start(RECIPE, "steps", 0.01, 900).milestones == [250, 510, 790]


def test_a_milestone_may_lie_beyond_any_run():
    recipe = RECIPE.model_copy(update={"milestones": (1e308,)})
    assert LrSchedule.start(recipe, "steps", 0.01, 10**9).at(10**9, recipe) == 0.01


def test_cosine_and_constant():
    cosine, constant = (LrSchedule.start(RECIPE, kind, 0.2, 100) for kind in ("cosine", "constant"))
    assert [cosine.at(step, RECIPE) for step in (0, 50, 100)] == pytest.approx([0.2, 0.1, 0])
    assert constant.at(99, RECIPE) == 0.2


def test_plateau_drops_three_times_when_the_error_stops_improving():
    schedule = LrSchedule.start(RECIPE, "plateau", 0.01, 1000)
    for epoch, error in enumerate([0.9, 0.8, 0.8, 0.85, 0.7, 0.7, 0.75, 0.7, *[0.6] * 30], 1):
        schedule.validated(epoch * 10, error, RECIPE)
    assert schedule.milestones == [80, 120, 160]
    assert [schedule.at(step, RECIPE) for step in (79, 80, 999)] == pytest.approx([1e-2, 1e-3, 1e-5])


@given(
    st.sampled_from(["steps", "cosine", "constant"]),
    st.integers(1, 200),
    st.lists(st.tuples(st.floats(0, 1), st.integers(1, 200)), max_size=3),
)
def test_lengthening_a_run_never_raises_the_rate(kind, end, extensions):
    schedule, rates = LrSchedule.start(RECIPE, kind, 0.01, end), []
    for share, more in extensions:
        stop = len(rates) + round(share * (end - len(rates)))
        rates += [schedule.at(step, RECIPE) for step in range(len(rates), stop)]
        schedule.extend(stop, end := end + more, RECIPE)
    rates += [schedule.at(step, RECIPE) for step in range(len(rates), end)]
    assert rates[0] == 0.01
    assert rates == sorted(rates, reverse=True)


def test_a_warm_up_climbs_to_the_rate():
    schedule = LrSchedule.start(RECIPE, "constant", 0.08, 100, warmup=4)
    assert [schedule.at(step, RECIPE) for step in range(6)] == pytest.approx([0.02, 0.04, 0.06, 0.08, 0.08, 0.08])
