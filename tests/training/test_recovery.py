"""After a divergence, the advice must work."""

import re

import pytest

from alexnet_cupy.checkpoint.weights_file import read_weights
from alexnet_cupy.network.network import Network
from tests.commands import finish, metrics, refusal, start, succeed, train_words
from tests.nets import TINY_FILE

# A lone dense layer's loss grows with the rate, and stays finite for as long as is wanted.
LINEAR = """
input = { size = 28, crop = 8, scale = 0.01 }
layers = [{ type = "dense", name = "fc", activation = "none" }]
training = { batch_size = 8, epochs = 6, schedule = "constant", weight_decay = 0 }
"""


@pytest.fixture
def words(tiny_set, tmp_path):
    (model := tmp_path / "linear.toml").write_text(LINEAR, encoding="utf-8")
    return train_words(tiny_set, tmp_path / "run", "--model", model)


def suggested_rate(advice):
    return re.search(r"--lr ([\d.e+-]*\d)", advice)[1]


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_run_goes_back_to_the_last_sane_checkpoint(ranks, words, tmp_path):
    succeed(*words, "--steps", 5)
    succeed(*words, "--lr", 1e25, "--steps", 6)  # whose loss was taken before its update

    advice = finish(start(words, ranks))[1] if ranks else refusal(*words)
    assert advice.count("The checkpoint of step 5 is sound") == 1
    assert (read_weights(tmp_path / "run/last.h5").step, len(metrics(tmp_path / "run"))) == (5, 1)
    succeed(*words, "--lr", suggested_rate(advice))
    assert max(line["train_loss"] for line in metrics(tmp_path / "run")) < 2.2


@pytest.mark.parametrize("flags", [[], ["--batch-size", 40, "--epochs", 1]], ids=["in training", "by its last step"])
@pytest.mark.parametrize("rate", [30, 1e15])
def test_a_wild_loss_ends_the_run_though_it_is_finite(rate, flags, words, tmp_path):
    advice = refusal(*words, *flags, "--lr", rate * (10 if flags else 1))
    assert "far worse than guessing" in advice
    assert not (tmp_path / "run/best.h5").exists()


def test_a_loss_that_starts_high_is_no_divergence(words, tmp_path):
    (tmp_path / "linear.toml").write_text(LINEAR.replace('"none"', '"none", weight_std = 20'), encoding="utf-8")
    succeed(*words, "--steps", 2)
    succeed(*words)
    assert min(line["train_loss"] for line in metrics(tmp_path / "run")) > 100


def test_with_no_sane_checkpoint_it_says_to_start_anew(words, tmp_path):
    succeed(*words, "--lr", 1e25, "--steps", 1)
    advice = refusal(*words)
    assert "Start anew in another --run" in advice
    succeed(*words, "--run", tmp_path / "anew", "--lr", suggested_rate(advice))
    assert metrics(tmp_path / "anew")[-1]["train_loss"] < 2.2


def test_sane_weights_with_a_ruinous_momentum_are_no_way_back(words, monkeypatch):
    read = Network.read
    with monkeypatch.context() as patch:
        patch.setattr(
            Network,
            "read",
            lambda net, what: {
                "fc": {k: v * (1e9 if what == "velocity" else 1) for k, v in read(net, what)["fc"].items()}
            },
        )
        succeed(*words, "--steps", 3)
    assert "Start anew" in refusal(*words, "--lr", 1e300)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_on_gpus_the_trial_starts_clean(precision, tiny_set, tmp_path, gpus):
    words = train_words(tiny_set, tmp_path, "--gpus", *gpus, "--precision", precision, "--batch-size", 13)
    succeed(*words, "--steps", 2)
    assert "The checkpoint of step 2 is sound" in refusal(*words, "--lr", 1e20)


def test_a_first_loss_that_is_not_finite_is_not_blamed_on_the_rate(tiny_set, tmp_path):
    (model := tmp_path / "loud.toml").write_bytes(TINY_FILE.read_bytes().replace(b"0.015625", b"3e38"))
    assert "the learning rate is not the cause" in refusal(*train_words(tiny_set, tmp_path, "--model", model))
