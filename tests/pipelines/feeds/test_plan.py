from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alexnet_cupy.models.reading import ablate, read_model
from alexnet_cupy.pipelines.feeds.plan import TrainingPlan, validation_plans

ALEXNET = read_model("alexnet")
EIGENVALUES = np.array([121.78, 37.094, 19.721]) ** 2
EIGENVECTORS = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]


def plan(images, batch_size, seed=0, model=ALEXNET):
    return TrainingPlan(model, images, batch_size, seed, EIGENVALUES, EIGENVECTORS)


def table(draw):
    return np.column_stack([draw.rows, *vars(draw.views).values()])


@given(st.integers(1, 60), st.integers(1, 70), st.integers(0, 2**32 - 1))
def test_each_epoch_shows_each_image_once(images, batch_size, seed):
    draws, steps = plan(images, batch_size, seed).batch_plans(), -(-images // batch_size)
    for epoch in ([draw.rows for draw in islice(draws, steps)] for _ in range(2)):
        assert sorted(np.concatenate(epoch)) == list(range(images))
        assert all(len(rows) == batch_size for rows in epoch[:-1])
    assert list(
        np.concatenate([draw.rows for draw in validation_plans(ALEXNET, np.arange(images), batch_size)])
    ) == list(range(images))


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 2**32 - 1), st.integers(0, 25))
def test_the_step_alone_restores_the_stream(images, batch_size, seed, step):
    through, resumed = (
        islice(plan(images, batch_size, seed).batch_plans(), step, step + 3),
        plan(images, batch_size, seed).batch_plans(step),
    )
    for expected, found in zip(through, resumed, strict=False):
        assert np.array_equal(table(found), table(expected))


def test_epochs_and_seeds_shuffle_globally_and_differently():
    orders = [
        np.arange(5000),
        *(draw.rows for draw in islice(plan(5000, 5000).batch_plans(), 2)),
        next(plan(5000, 5000, 1).batch_plans()).rows,
    ]
    assert np.abs(np.corrcoef(orders) - np.eye(4)).max() < 0.06


def test_every_crop_and_mirror_is_equally_likely():
    views = next(plan(200_000, 200_000).batch_plans()).views
    counts = np.bincount((views.top * 33 + views.left) * 2 + views.mirror)
    assert len(counts) == 33 * 33 * 2
    assert 0.9 < counts.var() / counts.mean() < 1.1  # as for Poisson counts


@pytest.mark.parametrize(
    ("preset", "deviations"), [("alexnet", [12.178, 3.709, 1.972]), ("alexnet-paper", [5.816, 0.540, 0.1525])]
)
def test_lighting_lies_along_the_principal_components(preset, deviations):
    lighting = next(plan(50_000, 50_000, model=read_model(preset)).batch_plans()).views.lighting
    assert (lighting @ EIGENVECTORS).std(axis=0) == pytest.approx(deviations, rel=0.02)


def test_without_crops_and_lighting_training_sees_what_validation_does():
    draw = next(plan(9, 9, model=ablate(ALEXNET, ["crops", "lighting"])).batch_plans())
    assert (
        table(draw)[:, 1:].tolist()
        == table(validation_plans(ALEXNET, np.arange(9), 9)[0])[:, 1:].tolist()
        == [[16, 16, 0, 0, 0, 0]] * 9
    )


def test_a_balanced_epoch_shows_the_classes_equally_and_spreads_itself_over_their_images():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 3], [90, 7, 3])).astype(np.int32)
    balanced = TrainingPlan(ALEXNET, 100, 25, 0, EIGENVALUES, EIGENVECTORS, labels)
    epochs = np.reshape([draw.rows for draw in islice(balanced.batch_plans(), 4 * 30)], (30, 100))
    assert np.bincount(labels[epochs[:3].ravel()]).tolist() == [100, 100, 0, 100]
    for rows in epochs:
        assert all(np.ptp(np.bincount(rows, minlength=100)[labels == label]) <= 1 for label in (0, 1, 3))
        assert len(set(labels[rows[:25]])) == 3
    assert len(np.unique(epochs)) == 100
    assert np.array_equal(next(balanced.batch_plans(9)).rows, epochs[2, 25:50])
