from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.figures.filters import colour_shares, draw_filters
from alexnet_cupy.models.reading import read_model
from tests.commands import refusal, succeed, train_words


def picture(name, filters):
    file = WeightsFile(read_model("alexnet"), ["a"], ["a"], None, {name: {"weight": filters}})
    return np.asarray(draw_filters(file, name))


def test_conv1_is_figure_3():
    filters = np.zeros((96, 3, 11, 11), np.float32)
    filters[:48, 0], filters[48:, 2] = 0.001, 5
    filters[1, :, 0, 10] = -0.001  # the second filter's top right corner
    enlarged = picture("conv1", filters)
    small = enlarged[::6, ::6]
    assert np.array_equal(small.repeat(6, 0).repeat(6, 1), enlarged)
    assert small.shape == (1 + 35 + 3 + 35 + 1, 16 * 12 + 1, 3)
    red, blue = ((small == colour).all(axis=2) for colour in ([255, 128, 128], [128, 128, 255]))
    assert (red[:37].sum(), red[37:].sum(), blue[:37].sum(), blue[37:].sum()) == (48 * 121 - 1, 0, 0, 48 * 121)
    assert not small[1, 13 + 10].any()


def test_other_layers_are_a_grey_tile_for_each_channel():
    filters = np.ones((256, 48, 5, 5), np.float32)
    filters[0] = 0
    grey = picture("conv2", filters)
    factor = round(np.sqrt((grey == 128).sum() / (48 * 25)))
    assert grey.ndim == 2
    assert (grey == 255).sum() == 255 * 48 * 25 * factor**2


def test_how_colourful_each_column_is():
    filters = np.random.default_rng(0).standard_normal((96, 3, 11, 11), np.float32)
    assert colour_shares(filters, 1) == [pytest.approx(2 / 3, abs=0.01)]
    filters[:48] = filters[:48, :1]
    filters[48:, 2] = -filters[48:, 0] - filters[48:, 1]
    assert colour_shares(filters, 2) == pytest.approx([0, 1], abs=1e-6)


@pytest.fixture
def in_a_run(tiny_set, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Run `alexnet-cupy train`" in refusal("dump-filters", "conv1")
    succeed(*train_words(tiny_set, "run", "--steps", 1))
    return tmp_path


def test_the_defaults(in_a_run, tiny_set):
    report = succeed("dump-filters", "conv1").stdout
    assert str(Path("run/last.h5")) in report
    assert "% in column 1" in report
    succeed(*train_words(tiny_set, "run", "--steps", 6))
    assert f"{Path('run/best.h5')}, at step 5" in succeed("dump-filters", "conv2").stdout
    assert [Image.open(f"conv{n}.png").mode for n in (1, 2)] == ["RGB", "L"]


def test_bad_input(in_a_run):
    for layer in ("conv9", "fc6", "../conv1"):
        assert "Choose from: conv1, conv2, conv3" in refusal("dump-filters", layer)
    assert "End it in .png" in refusal("dump-filters", "conv1", "--out", "run/last.h5")
    assert f"Cannot write {Path('missing/conv1.png')}" in refusal("dump-filters", "conv1", "--out", "missing/conv1.png")
    assert "is not a weights file" in refusal("dump-filters", "conv1", "--weights", "run/curves.png")
