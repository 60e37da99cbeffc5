"""Models a step of `alexnet` or its whole run, on one or two H100s or T4s. It needs no GPU, and measures nothing."""

import argparse
import json
from collections import Counter

from benchmarks.counts import BATCH_SIZE
from benchmarks.estimate.cards import CARDS, choose_card
from benchmarks.estimate.imagenet import estimate_run
from benchmarks.estimate.step_time import StepModel
from benchmarks.estimate.trace import trace_step
from tests import gpusim


def estimate(machine, name: str, cards: int | None = None, link: float | None = None, peer_access: bool = True) -> dict:
    card = choose_card(name, cards, link, peer_access)
    model = StepModel(trace_step(machine, card), card)
    step, slowest, fastest = (model.microseconds(rates) for rates in (card, card.gloomy(), card.hopeful()))
    return {
        "basis": "modelled, not measured",
        "card": name,
        "cards": card.count,
        "link_gb_per_second": card.link_rate / 1e3,
        "precision": card.precision,
        "step_microseconds": step,
        "images_per_second": BATCH_SIZE / step * 1e6,
        "images_per_second_range": [BATCH_SIZE / time * 1e6 for time in (slowest, fastest)],
        "launches": [
            {
                "name": launch.record.name,
                "gpu": launch.record.gpu,
                "microseconds": launch.timing.microseconds,
                "dram_bytes": launch.dram_bytes,
                "limited_by": launch.timing.limited_by,
                "limits": launch.timing.limits,
                "remark": launch.timing.remark,
            }
            for launch in model.launches(card)
        ],
    }


def show(report: dict) -> None:
    print(f"{'':3} GPU {'':20}{'us':>7}{'DRAM MB':>9}  limit")
    times, counts = Counter(), Counter()
    for number, launch in enumerate(report["launches"]):
        print(
            f"{number:3} {launch['gpu']:3} {launch['name']:20}{launch['microseconds']:7.1f}"
            f"{launch['dram_bytes'] / 1e6:9.1f}  {launch['limited_by']:8} {launch['remark']}"
        )
        if launch["gpu"] == 0:
            times[launch["name"]] += launch["microseconds"]
            counts[launch["name"]] += 1
    print(f"\n{'On the first card':20}{'launches':>9}{'us':>8}")
    for name, time in times.most_common():
        print(f"{name:20}{counts[name]:9}{time:8.0f}")
    slowest, fastest = report["images_per_second_range"]
    link = f" over {report['link_gb_per_second']:g} GB/s" if report["cards"] == 2 else ""
    print(
        f"\nModelled, not measured: {report['step_microseconds']:,.0f} us a step, or "
        f"{report['images_per_second']:,.0f} images/s, on {report['cards']} {report['card'].upper()}{link} in "
        f"{report['precision']}.\nWith every assumption at one end of its range: {slowest:,.0f} to {fastest:,.0f}."
    )


def show_run(report: dict) -> None:
    needs = ", ".join(f"the {part} {time:,.0f}" for part, time in report["later_step_microseconds"].items())
    print(
        f"\nImageNet, with {report['cached_images']:,} images cached. The first epoch takes "
        f"{report['first_epoch_seconds']:.0f} s, and a validation {report['validation_seconds']:.1f} s.\n"
        f"For a later step, each part needs this many us: {needs}.\n"
        f"Modelled, not measured: 90 epochs take {report['minutes']:.1f} minutes. The limit is the {report['limit']}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimate", description=__doc__)
    parser.add_argument("--card", choices=CARDS, default="h100")
    parser.add_argument("--cards", type=int, choices=(1, 2), help="default: one H100, or two T4s")
    parser.add_argument("--link", type=float, metavar="GB_PER_SECOND", help="each way (default: 25, or 8 for T4s)")
    parser.add_argument("--no-peer-access", action="store_true", help="as between GeForce cards")
    parser.add_argument("--imagenet", action="store_true", help="add the paper's whole run, and what limits it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    flags = parser.parse_args()
    if flags.link is not None and not flags.link > 0:
        parser.error("--link must be above 0")
    machine, hardware = gpusim.install(with_dali=False), (flags.card, flags.cards, flags.link, not flags.no_peer_access)
    report = estimate(machine, *hardware) | (estimate_run(machine, choose_card(*hardware)) if flags.imagenet else {})
    if flags.json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
        if flags.imagenet:
            show_run(report)
