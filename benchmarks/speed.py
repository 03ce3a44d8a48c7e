"""Whole fits on one core, beside R's mvtnorm at equal accuracy: 10,000 rows, 2 bits.

    python benchmarks/speed.py

R gets a shift for each row, and few points: enough to bring it safely within 0.1 standard
errors of the exact maximum. Its time leaves out starting R and reading the files.
Both are medians over fresh data sets.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import (
    QUARTILES,
    autoregressive,
    describe_machine,
    distance,
    laws,
    run_r,
    simulate,
    timed,
    use_one_core,
)

import qmix

ROWS = 10_000
R_POINTS = {10: 19, 20: 31}
FIRST_CALL = """
import time
start = time.perf_counter()
import numpy as np, qmix
x = np.random.default_rng(0).multivariate_normal(
    np.zeros(10), 0.5 ** abs(np.arange(10) - np.arange(10)[:, None]), 10_000
)
if "{family}" != "Gaussian":
    x *= np.sqrt(np.random.default_rng(1).wald(1, 1, (10_000, 1)))
quantizer = qmix.Quantizer([-0.6745, 0.0, 0.6745])
qmix.fit(qmix.{family}, quantizer.boxes(quantizer(x)))
print(time.perf_counter() - start)
"""


def mvtnorm(data):
    with tempfile.TemporaryDirectory() as folder:
        for side in ("lower", "upper"):
            np.savetxt(Path(folder, f"{side}.csv"), getattr(data, side), delimiter=",")
        if run_r("mvtnorm_fit.R", folder, f"M={R_POINTS[data.dim]}", "rowshift=1") is None:
            return None
        return json.loads(Path(folder, "mvtnorm.json").read_text())


def warm_fits(law):
    qmix.fit(type(law), simulate(law, QUARTILES, ROWS, 99))
    samples = [simulate(law, QUARTILES, ROWS, seed) for seed in range(7)]
    seconds, fits = zip(*(timed(qmix.fit, type(law), data) for data in samples))
    errors = np.median([timed(getattr, fit, "stderr")[0] for fit in fits[:3]])
    passes = np.median([fit.steps for fit in fits])
    print(
        f"dim {law.dim} {type(law).__name__}: {np.median(seconds):.3f} s, {passes:.0f} passes; "
        f"standard errors {errors:.1f} s more",
        flush=True,
    )
    return np.median(seconds), samples, fits


def main():
    use_one_core()
    describe_machine()
    for dim in R_POINTS:
        family = laws(autoregressive(dim))
        ours, samples, fits = warm_fits(family["gaussian"])
        for name in ("t", "gh"):
            print(f"  {warm_fits(family[name])[0] / ours:.1f} times the Gaussian fit")
        peers = [mvtnorm(data) for data in samples[:3]]
        if peers[0] is not None:
            exact = qmix.fit(qmix.Gaussian, samples[0], accuracy=0.01, key=1)
            theirs = {"loc": peers[0]["mean"], "scatter": peers[0]["covariance"]}
            errors = [distance(e, exact.model, exact.stderr) for e in (vars(fits[0].model), theirs)]
            seconds = np.median([peer["seconds"] for peer in peers])
            print(
                f"dim {dim} mvtnorm: {seconds:.2f} s, {seconds / ours:.0f} times ours. Distance to "
                f"the exact maximum: ours {errors[0]:.3f}, mvtnorm {errors[1]:.3f}"
            )
    for family in ("Gaussian", "StudentT", "GeneralizedHyperbolic"):
        output = subprocess.check_output([sys.executable, "-c", FIRST_CALL.format(family=family)])
        print(f"first {family} fit in a new process, dim 10, with imports: {float(output):.1f} s")


if __name__ == "__main__":
    main()
