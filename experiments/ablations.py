"""The paper's ablations with `mini`, over three seeds. Flags that are not listed here go to `train`."""

import argparse
import sys
from pathlib import Path
from statistics import fmean, stdev

from experiments.runs import history, start_training

IDEAS = (None, "lrn", "overlap", "dropout", "lighting")
SEEDS = (0, 1, 2)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="photos, prepared with --size 64")
    parser.add_argument("--out", type=Path, default=Path("ablations"))
    flags, rest = parser.parse_known_args()
    print("The last epoch's top-1 errors: mean and standard deviation over the seeds")
    for idea in IDEAS:
        name, without = (f"no-{idea}", ["--without", idea]) if idea else ("all", [])
        ends = []
        for seed in SEEDS:
            run = flags.out / f"{name}-{seed}"
            if start_training(run, "--data", flags.data, "--model", "mini", "--seed", seed, *without, *rest).wait():
                sys.exit(f"{run} failed.")
            ends.append(history(run)[-1])
        errors = {split: [end[f"{split}_top1_error"] for end in ends] for split in ("val", "train")}
        print(f"{name:12}", *(f"{s} {fmean(e):.1%} ± {stdev(e):.1%}" for s, e in errors.items()), sep="  ", flush=True)
