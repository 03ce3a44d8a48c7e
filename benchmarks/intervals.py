"""How often 95% intervals cover the truth, for each family: dim 3, 2,000 rows, 3 bits.

python benchmarks/intervals.py [REPEATS [FAMILY ...]]
"""

import collections
import sys
import warnings

import numpy as np
from common import autoregressive, describe_machine, laws, simulate

import qmix


def main():
    describe_machine()
    warnings.simplefilter("ignore", qmix.FitWarning)
    repeats = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    quantizer = qmix.Quantizer.uniform(3, -4, 4)
    print("family | loc, scatter and skew | shape | statuses")
    for name, law in laws(autoregressive(3)).items():
        if sys.argv[2:] and name not in sys.argv[2:]:
            continue
        covered, statuses = collections.defaultdict(list), collections.Counter()
        for seed in range(repeats):
            fit = qmix.fit(type(law), simulate(law, quantizer, 2000, seed))
            statuses[fit.status] += 1
            intervals = fit.confidence_intervals()
            for field, truth in vars(law).items():
                low, high = np.moveaxis(getattr(intervals, field), -1, 0)
                hits = (low <= truth) & (truth <= high)  # no interval counts as a miss
                hits = hits[np.tril_indices(3)] if field == "scatter" else np.ravel(hits)
                covered["main" if truth.ndim else "shape"].extend(hits)
        shape = f"{np.mean(covered['shape']):.1%}" if covered["shape"] else "none"
        print(f"{name} | {np.mean(covered['main']):.1%} | {shape} | {dict(statuses)}", flush=True)


if __name__ == "__main__":
    main()
