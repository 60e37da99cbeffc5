import json

import pytest

from alexnet_cupy.backends.devices import choose_devices
from alexnet_cupy.checks import speed
from alexnet_cupy.pipelines.feeds.loaders import has_dali
from alexnet_cupy.pipelines.jobs import bench
from tests.backends.planting import plant
from tests.commands import refusal, run, succeed
from tests.nets import TINY, TINY_FILE, assert_close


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
        *["DALI feed"] * has_dali(),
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
    assert report.endswith("0 passed, 0 failed, 5 skipped.\n")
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
        (bench, "FEED_SECONDS", 0.01),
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


def test_timing_the_layers_leaves_the_weights_alone(monkeypatch):
    monkeypatch.setattr(speed, "SECONDS_PER_ROUND", 1e-3)
    network = speed.bench_network(TINY, choose_devices(cpu=True), 4)
    before = network.read()
    speed.layer_times(network)
    assert all(arrays["weight"].any() for arrays in network.read("gradient").values())
    assert_close(network.read(), before, 0)
