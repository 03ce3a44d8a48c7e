"""Many columns: 20,000 rows and a full scatter, each in a new process, with compiling and printing.

    python benchmarks/dimensions.py [--check]

--check also refits with another key and a finer accuracy, and measures the distance.
"""

import subprocess
import sys

import numpy as np
from common import QUARTILES, autoregressive, describe_machine, laws, peak_gib, simulate, timed

import qmix

CASES = {
    "Gaussian, dim 100, 2 bits": ("gaussian", autoregressive(100), QUARTILES),
    "Gaussian, dim 50, 1 bit, correlations 0.9^k": (
        "gaussian",
        autoregressive(50, 0.9),
        qmix.Quantizer.sign(),
    ),
    "Gaussian, dim 50, 1 bit, all correlations 0.8": (
        "gaussian",
        0.8 + 0.2 * np.eye(50),
        qmix.Quantizer.sign(),
    ),
    "t, dim 50, 2 bits": ("t", autoregressive(50), QUARTILES),
}


def measure(label):
    name, scatter, quantizer = CASES[label]
    law = laws(scatter)[name]
    data = simulate(law, quantizer, 20_000, 0)
    seconds, fit = timed(qmix.fit, type(law), data)
    seconds += timed(str, fit)[0]
    print(
        f"{label}: {fit.status} in {seconds:.0f} s and {fit.steps} passes, {peak_gib():.1f} GiB; "
        f"claimed error {fit.integration_error:.3f}",
        flush=True,
    )
    if "--check" in sys.argv:
        finer = qmix.fit(fit.model, data, key=1, accuracy=0.7 * fit.integration_error).model
        # The estimates' spread about the truth stands in for their standard errors, lag by lag.
        gaps, errors = (finer.correlation - other.correlation for other in (fit.model, law))
        lags = range(1, law.dim - 10)
        ratios = [np.mean(np.diag(gaps, k) ** 2) / np.mean(np.diag(errors, k) ** 2) for k in lags]
        print(f"  distance to the refit {np.mean(ratios) ** 0.5:.3f}", flush=True)


if __name__ == "__main__":
    if chosen := [label for label in CASES if label in sys.argv]:
        measure(chosen[0])
    else:
        describe_machine()
        for label in CASES:
            subprocess.run([sys.executable, __file__, label, *sys.argv[1:]], check=True)
