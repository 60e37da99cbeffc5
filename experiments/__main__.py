"""Test a claim of the paper: train what is still missing, print the verdict and draw the figure.

The runs behind docs/paper.md come with the clone, so nothing is trained unless --results names another folder.
Stop it at any time: the same command continues. `python -m experiments table2` needs ImageNet, and has its own flags.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from alexnet_cupy import AlexNetError
from experiments import table2
from experiments.claims import CLAIMS
from experiments.figures import draw
from experiments.lab import Lab
from experiments.tables import measurement_table, verdict_table

KEPT = Path(__file__).with_name("results")
NAMES = list(dict.fromkeys(claim.experiment for claim in CLAIMS))


def main(words: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if words is None else words
    if words and words[0] == "table2":
        table2.main(words[1:])
        return
    parser = argparse.ArgumentParser("python -m experiments", description=__doc__)
    parser.add_argument("name", metavar="NAME", choices=[*NAMES, "all"], help=f"{', '.join(NAMES)} or all")
    parser.add_argument("--data", type=Path, default=Path("cifar"), metavar="DIR", help="CIFAR-10, prepared (cifar)")
    parser.add_argument("--results", type=Path, default=KEPT, metavar="DIR", help="for the runs and the figures")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    flags = parser.parse_args(words)

    lab = Lab(flags.results, flags.data, ("--cpu",) if flags.cpu else ())
    findings = [claim.measure(lab) for claim in CLAIMS if flags.name in (claim.experiment, "all")]
    print(verdict_table(findings), measurement_table(findings), sep="\n\n", end="\n\n")
    for name in NAMES if flags.name == "all" else [flags.name]:
        picture = lab.results / f"{name}.png"
        draw([found for found in findings if found.claim.experiment == name]).savefig(picture)
        print(f"Drew {picture}.")


if __name__ == "__main__":
    try:
        main()
    except (AlexNetError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
