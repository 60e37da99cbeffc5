"""The model of a step's time. It is arithmetic on counts, so nothing here is timed."""

from collections import defaultdict

import numpy as np
import pytest

from alexnet_cupy.network import overlap
from benchmarks.estimate.__main__ import estimate, show, show_run
from benchmarks.estimate.cards import CARDS, choose_card
from benchmarks.estimate.imagenet import estimate_run
from benchmarks.estimate.kept import kept_launches, without_copies
from benchmarks.estimate.product_time import product_time
from benchmarks.estimate.step_time import StepModel
from tests.gpusim.records import Copy, Product, Record
from tests.marks import further
from tests.outside_data import require_outside


@pytest.mark.parametrize(("card", "least"), [("h100", 62_000), pytest.param("t4", 7_250, marks=further)])
def test_the_modelled_rate(card, least, machine, capsys):
    report = estimate(machine, card)
    slowest, fastest = report["images_per_second_range"]
    assert least <= report["images_per_second"] < 1.25 * least
    assert slowest < report["images_per_second"] < fastest

    # The streams can hide some launches, but no step is quicker than its bytes.
    launches = [launch for launch in report["launches"] if launch["gpu"] == 0]
    assert report["step_microseconds"] > sum(launch["dram_bytes"] for launch in launches) / CARDS[card].dram_rate
    # fc6's update reads a 16-bit gradient, and reads and writes fp32 momentum and weights. fp16 adds a copy.
    per_weight = max(launch["dram_bytes"] for launch in launches) / (9216 * 4096 / CARDS[card].count)
    assert per_weight == pytest.approx({"h100": 18, "t4": 20}[card], rel=0.01)
    show(report)
    assert "Modelled, not measured" in capsys.readouterr().out


def test_the_second_card_pays(machine):
    one, two = (estimate(machine, "h100", cards, link=25)["images_per_second"] for cards in (1, 2))
    assert 1.35 < two / one < 2


def test_also_without_peer_access_since_crossings_are_queued_as_they_become_ready(machine, monkeypatch):
    def step():
        return estimate(machine, "h100", 2, peer_access=False)["step_microseconds"]

    in_turns = step()
    assert in_turns < 1.01 * estimate(machine, "h100", 2)["step_microseconds"]
    monkeypatch.setattr(overlap, "product", lambda stretches, batches: [(s, b) for b in batches for s in stretches])
    assert step() > 1.05 * in_turns


@pytest.mark.parametrize(
    ("cards", "link", "least", "most", "limit"),
    [
        (2, 25, 22, 30, "step"),
        (1, 25, 70, 80, "decoder"),
        pytest.param(2, 8, 46, 70, "link", marks=further),
    ],
)
def test_the_whole_run(cards, link, least, most, limit, machine, capsys):
    report = estimate_run(machine, choose_card("h100", cards, link))
    assert (least < report["minutes"] <= most, report["limit"]) == (True, limit)
    assert report["cached_images"] == pytest.approx(cards * 390_000, rel=0.02)
    # 15 MB of maps leave each of two cards in a step, and half of a batch's crops.
    assert report["later_step_microseconds"]["link"] == pytest.approx((cards - 1) * 24_600 / link, rel=0.03)
    show_run(report)
    assert "Modelled, not measured" in capsys.readouterr().out


def test_the_kept_launches_are_the_models(machine):
    """If not, run `python -m benchmarks.estimate.kept`."""
    launches = without_copies(estimate(machine, "h100"))
    assert kept_launches() == [(name, pytest.approx(time, rel=0.02, abs=0.1)) for name, time in launches]


def test_copies_share_the_link_out_of_a_card():
    def step(*gpus):
        copies = [Record("copy", Copy(25_000_000, False), [], gpu, number, 1, {}) for number, gpu in enumerate(gpus)]
        return StepModel(copies, CARDS["h100"]).microseconds(CARDS["h100"])

    assert (step(0), step(0, 1), step(0, 0)) == pytest.approx((1000, 1000, 2000), rel=0.01)


def test_products_agree_with_published_timings():
    import pyarrow.parquet as pq

    published, times = require_outside("../prototypes/step_time/published"), defaultdict(list)
    for framework in ("sglang", "vllm", "trt"):
        for row in pq.read_table(published / f"{framework}.parquet").to_pylist():
            if row["gemm_dtype"] == "bfloat16" and min(row["m"], row["n"], row["k"]) >= 128 and row["m"] % 128 == 0:
                times[row["n"], row["m"], row["k"]].append(1000 * row["latency"])
    shapes = [(shape, np.median(found)) for shape, found in sorted(times.items()) if len(found) == 3]
    held_out = [(shape, time) for shape, time in shapes if 10 < time < 150][1::4]  # the fit took [::4]
    ratios = [
        product_time(Product(m, n, k), CARDS["h100"], 2 * k * (m + n)).microseconds / time
        for (m, n, k), time in held_out
    ]
    assert len(ratios) == 964
    assert np.percentile(ratios, [10, 90]) == pytest.approx([1, 1], abs=0.1)
