"""The modelled launches of `alexnet` on one H100, kept in a file for machines that cannot run the simulator.

`python -m benchmarks.estimate.kept` writes it anew, and a test fails when it is out of date.
"""

import csv
from pathlib import Path

PATH = Path(__file__).with_name("h100-launches.csv")


def without_copies(report: dict) -> list[tuple[str, float]]:
    return [(launch["name"], launch["microseconds"]) for launch in report["launches"] if launch["name"] != "copy"]


def kept_launches() -> list[tuple[str, float]]:
    with PATH.open(newline="") as file:
        return [(row["name"], float(row["modelled_microseconds"])) for row in csv.DictReader(file)]


if __name__ == "__main__":
    from benchmarks.estimate.__main__ import estimate
    from tests import gpusim

    launches = without_copies(estimate(gpusim.install(with_dali=False), "h100"))
    PATH.write_text(
        "name,modelled_microseconds\n" + "".join(f"{name},{time:.1f}\n" for name, time in launches), "utf-8"
    )
