import json
import shutil

import numpy as np
import pytest
from PIL import Image

from alexnet_cupy import load
from alexnet_cupy.inference import retrieval
from alexnet_cupy.inference.classifier import Classifier
from alexnet_cupy.pipelines import open_split
from tests.commands import before_call, refusal, run, succeed
from tests.marks import posix_only
from tests.nets import TINY, save_random_weights


@pytest.fixture
def words(tiny_set, tiny_run, tmp_path):
    """The query is training image 17."""
    shutil.copy(tiny_run / "last.h5", tmp_path / "w.h5")
    Image.fromarray(open_split(tiny_set, "train").image(17)).save(tmp_path / "query.png")
    return ["neighbours", tmp_path / "query.png", "--data", tiny_set, "--weights", tmp_path / "w.h5"]


def test_they_are_the_nearest_in_the_last_hidden_layer(words, tiny_set, tmp_path, monkeypatch):
    monkeypatch.setattr(retrieval, "BLOCK_VALUES", 7 * 64)
    split = open_split(tiny_set, "train")
    vectors = load(tmp_path / "w.h5", "cpu").features([split.image(i) for i in range(40)])
    distances = np.linalg.norm(vectors - vectors[17], axis=1)
    (result,) = json.loads(succeed(*words, "--cpu", "--json", "--figure", tmp_path / "alike.png").stdout)
    assert [near["index"] for near in result["neighbours"]] == distances.argsort()[:6].tolist()
    assert [near["distance"] for near in result["neighbours"]] == pytest.approx(np.sort(distances)[:6], abs=0.01)
    assert result["neighbours"][0]["class"] == split.classes[split.labels[17]]
    assert Image.open(tmp_path / "alike.png").size == (1000, 160)
    assert len(succeed(*words, "--cpu", "--top", 100).stdout.splitlines()) == 1 + 40


def test_the_index_is_kept_until_the_weights_change(words, tmp_path):
    assert "Indexing 40 training images" in succeed(*words, "--cpu").stderr
    assert "Indexing" not in succeed(*words, "--cpu").stderr
    save_random_weights(tmp_path / "w.h5", TINY)
    assert "Indexing" in succeed(*words, "--cpu").stderr


@pytest.mark.parametrize("call", [2, pytest.param(4, marks=posix_only)], ids=["while it indexes", "before it searches"])
def test_a_second_search_with_other_weights_does_not_spoil_the_first(call, words, tmp_path, monkeypatch):
    words = [str(word) for word in (*words, "--cpu", "--index")]
    expected = succeed(*words, tmp_path / "alone.h5").stdout
    save_random_weights(tmp_path / "other.h5", TINY)
    second = [*words, str(tmp_path / "shared.h5"), "--weights", str(tmp_path / "other.h5")]
    before_call(monkeypatch, Classifier, "features", call, lambda: succeed(*second))
    assert succeed(*words, tmp_path / "shared.h5").stdout == expected


@pytest.mark.parametrize("place", ["cpu", "gpus"])
def test_codes(place, words, request, monkeypatch):
    monkeypatch.setattr(retrieval, "STEPS", 20)
    device = ["--cpu"] if place == "cpu" else ["--gpus", *request.getfixturevalue("gpus")]
    first, second = (succeed(*words, *device, "--batch-size", 8, "--codes", 72, "--json") for _ in range(2))
    assert "9 bytes an image against 128" in first.stderr
    assert ("autoencoder" in second.stderr, second.stdout) == (False, first.stdout)
    assert {"index": 17, "distance": 0}.items() <= json.loads(first.stdout)[0]["neighbours"][0].items()


def test_bad_input(words, tmp_path, monkeypatch):
    before = (tmp_path / "w.h5").read_bytes()
    assert "is not a feature index file" in refusal(*words, "--cpu", "--index", tmp_path / "w.h5")
    assert (tmp_path / "w.h5").read_bytes() == before
    assert "multiple of 8" in refusal(*words, "--codes", 12)
    assert "Cannot read gone.jpg" in refusal("neighbours", "gone.jpg", *words[2:], "--cpu")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=100))
        assert "free. Choose another --index" in refusal(*words, "--cpu")
    result = run(*words, "gone.jpg", "--cpu")
    assert (result.exit_code, len(result.stdout.splitlines())) == (1, 7)
