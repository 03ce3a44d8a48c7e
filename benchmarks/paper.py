"""The four estimation experiments of "ML Estimation from Bits", with their figures.

    python benchmarks/paper.py [--quick] [--out FOLDER] [convergence] [bits] [one_bit] [families]

--quick runs every experiment at a small size, which shows that it works and little else.
"""

import argparse
import warnings
from pathlib import Path

from experiments import bits, convergence, families, one_bit

import qmix

EXPERIMENTS = {"convergence": convergence, "bits": bits, "one_bit": one_bit, "families": families}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="experiment")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("figures"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", qmix.FitWarning)  # the tables count them
    for name in options.names or EXPERIMENTS:
        print(f"\n{EXPERIMENTS[name].__doc__}", flush=True)
        EXPERIMENTS[name].run(options.quick).savefig(options.out / f"{name}.png")
