import json
from itertools import islice

import pytest

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.checks import speed
from alexnet_cupy.config import LoaderOptions
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.feeds.loaders import has_dali
from alexnet_cupy.pipelines.jobs import bench, forecast
from tests.backends.planting import plant
from tests.commands import refusal, run, succeed
from tests.nets import TINY, TINY_FILE, assert_close, build


def test_info(tiny_set):
    table = [line.split() for line in succeed("info", "alexnet").stdout.splitlines()]
    assert ["conv1", "11x11/4,", "relu", "55x55x96", "34,944", "105,415,200"] in table
    assert ["pool5", "max_pool,", "3x3/2", "6x6x256"] in table
    assert table[-1] == ["total", "60,965,224", "724,406,816"]
    assert "train: 40 images, 5 to 5 per class" in succeed("info", tiny_set).stdout
    assert "tiny: two columns, 24x24 crops" in succeed("info", TINY_FILE).stdout
    assert "alexnet-paper.toml" in succeed("info").stdout
    assert "no file, folder or preset called vgg" in refusal("info", "vgg")


def test_check_passes(gpus):
    report = succeed("check", "--model", TINY_FILE).stdout
    for part in (
        "devices",
        "fused_activation_backward in",
        "matmul in",
        *(
            "image_moments",
            "group_moments",
            "batch_norm_forward in",
            "batch_norm_backward_sums",
            "batch_norm_backward in",
            "update_running_average",
        ),
        "whole step in fp32",
        "two-device exchange",
        "crop in",
        "cache  ",
        *["DALI feed", "cache, filled by DALI"] * has_dali(),
    ):
        assert f"passed   {part}" in report
    assert report.endswith(f"0 failed, {0 if has_dali() else 1} skipped.\n")


def test_check_skips_with_the_reason(machine):
    assert (
        "skipped  two-device exchange                    one device was chosen"
        in succeed("check", "--model", TINY_FILE, "--gpus", 1).stdout
    )
    machine.hardware.gpus = 0
    report = succeed("check").stdout
    assert "no NVIDIA driver" in report
    assert report.endswith("0 passed, 0 failed, 6 skipped.\n")
    assert "no NVIDIA driver" in refusal("check", "--gpus", 0)


def test_check_fails_on_a_wrong_kernel(machine, monkeypatch):
    plant(monkeypatch, "if (addend)", "if (false)")
    plant(monkeypatch, "value * (1 - value)", "value")  # the model has no sigmoid, and no smoothing
    plant(monkeypatch, " + smoothing / classes", "")
    result = run("check", "--model", TINY_FILE)
    assert result.exit_code == 1
    assert "FAILED   take_half" in result.stdout
    assert "FAILED   fused_activation_backward_quad" in result.stdout
    assert "FAILED   softmax_loss" in result.stdout
    assert "FAILED   two-device exchange" in result.stdout
    assert "passed   whole step in fp32" in result.stdout


@pytest.mark.parametrize("place", ["cpu", "gpus"])
def test_bench_reports_every_figure(place, request, monkeypatch):
    for module, name, value in (
        (speed, "SECONDS_PER_ROUND", 1e-4),
        (speed, "CEILING_SIDE", 256),
        (forecast, "FEED_SECONDS", 0.01),
    ):
        monkeypatch.setattr(module, name, value)
    words = [
        "bench",
        "--model",
        TINY_FILE,
        *(["--cpu"] if place == "cpu" else ["--gpus", *request.getfixturevalue("gpus")]),
    ]
    if place == "cpu":
        assert "with plain im2col" in succeed(*words).stdout
        return
    report = json.loads(succeed(*words, "--json").stdout)
    assert list(report["images_per_second"]) == ["step", "feed", "feed_and_step", "plain_im2col_step"]
    assert all(value > 0 for part in ("images_per_second", "matmul", "memory") for value in report[part].values())
    assert [layer["layer"] for layer in report["layers_ms"]] == [
        "conv1",
        "conv2",
        "conv3",
        "fc6",
        "dropout",
        "fc8",
        "softmax",
    ]
    assert [row["load"] for row in report["hw_decoder_loads"]] == list(bench.DECODER_LOADS) * has_dali()
    assert all(row["images_per_second"] > 0 for row in report["hw_decoder_loads"])
    assert [layer["layer"] for layer in report["plain_im2col_layers_ms"]] == ["conv1", "conv2", "conv3"]


def test_check_fails_if_the_cache_changes_the_images(machine, monkeypatch):
    plant(monkeypatch, "(window[1] + y) * SIDE", "y * SIDE")
    assert "FAILED   cache  " in run("check", "--model", TINY_FILE).stdout


@pytest.mark.parametrize(
    ("cached", "later", "alone", "limit"),
    [(999, 1.1, 0, "step"), (13, 2, 1.9, "decoder"), (13, 2, 1, "link"), (0, 3, 3, "decoder")],
)
def test_the_forecast(cached, later, alone, limit, tiny_set, machine, monkeypatch):
    monkeypatch.setattr(forecast.FeedTrial, "seconds", lambda *_, validates=False: 0.5 if validates else later)
    monkeypatch.setattr(forecast.FeedTrial, "seconds_alone", lambda *_: alone)
    network, options = build(TINY, choose_devices([0, 1]), 16), LoaderOptions(cache_gb=(cached + 0.5) * 2352e-9)
    trial = forecast.FeedTrial(network, open_split(tiny_set, "train"), "pillow", options)
    run, epochs = forecast.forecast(trial, 16, step=1, streamed=3), TINY.training.epochs
    assert (run["limit"], run["cached_share"]) == (limit, {999: 1, 13: 0.25, 0: 0}[cached])
    assert run["hours"] * 3600 == pytest.approx((3 * 3 + (epochs - 1) * 3 * later + epochs * 0.5) / 0.97)


@pytest.mark.parametrize(("held", "is_divided"), [(0, False), (0.5, True), (1, True), (1, False)])
def test_the_forecast_is_timed_with_the_real_share_cached(held, is_divided, tiny_set, machine):
    network = build(TINY, choose_devices([0, 1]), 8)
    trial = forecast.FeedTrial(network, open_split(tiny_set, "train"), "pillow", LoaderOptions())
    with trial._batches(held, is_divided) as batches:
        _, *later = islice(batches, 6)
    assert sum(len(share.crops) + len(share.photos) for batch in later for share in batch.shares) == pytest.approx(
        40 * (1 - held) if held else 40
    )
    assert {batch.is_divided for batch in later} == {is_divided or not held}


def test_timing_the_layers_leaves_the_weights_alone(monkeypatch):
    monkeypatch.setattr(speed, "SECONDS_PER_ROUND", 1e-3)
    network = speed.bench_network(TINY, choose_devices(cpu=True), 4)
    before = network.read()
    speed.layer_times(network)
    assert all(arrays["weight"].any() for arrays in network.read("gradient").values())
    assert_close(network.read(), before, 0)
