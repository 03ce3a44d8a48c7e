"""Whole fits on one core, beside R's mvtnorm at equal accuracy: 10,000 rows.

    python benchmarks/speed.py

R gets a shift for each row, and few points: enough to bring it safely within 0.1 standard
errors of the exact maximum. Its time leaves out starting R and reading the files.
Ours is the median over seven fresh data sets.
"""

import numpy as np
from common import (
    QUARTILES,
    autoregressive,
    describe_machine,
    distance,
    laws,
    mvtnorm,
    simulate,
    timed,
    use_one_core,
)

import qmix

ROWS = 10_000
R_POINTS = {10: 19, 20: 31}
OTHER_CASES = [
    ("1 bit, correlations 0.9^k", 0.9, qmix.Quantizer.sign(), (31, 61, 127, 251, 509, 1021)),
    ("8 bits", 0.5, qmix.Quantizer.uniform(8, -4, 4), (5, 7, 13)),
]


def warm_fits(law, quantizer=QUARTILES):
    qmix.fit(type(law), simulate(law, quantizer, ROWS, 99))
    samples = [simulate(law, quantizer, ROWS, seed) for seed in range(7)]
    seconds, fits = zip(*(timed(qmix.fit, type(law), data) for data in samples))
    errors = timed(getattr, fits[0], "stderr")[0]
    passes = np.median([fit.steps for fit in fits])
    print(
        f"dim {law.dim} {type(law).__name__}: {np.median(seconds):.3f} s, {passes:.0f} passes; "
        f"standard errors {errors:.1f} s more",
        flush=True,
    )
    return np.median(seconds), samples, fits


def compare(label, ours, samples, fit, ladder):
    """Gives the peer more and more points, until it is within 0.1 standard errors."""
    exact = qmix.fit(qmix.Gaussian, samples[0], accuracy=0.015, key=1)
    for points in ladder:
        if (peer := mvtnorm(samples[0], points)) is None:
            return
        errors = [distance(e, exact.model, exact.stderr) for e in (vars(fit.model), peer[1])]
        if errors[1] < 0.1:
            break
    seconds = np.median([peer[0], *(mvtnorm(data, points)[0] for data in samples[1:])])
    print(
        f"  {label}, mvtnorm, {points} points: {seconds:.2f} s, {seconds / ours:.0f} times ours. "
        f"Distance to the exact maximum: ours {errors[0]:.3f}, mvtnorm {errors[1]:.3f}",
        flush=True,
    )


def main():
    use_one_core()
    describe_machine()
    for dim, points in R_POINTS.items():
        family = laws(autoregressive(dim))
        ours, samples, fits = warm_fits(family["gaussian"])
        compare("2 bits", ours, samples[: 3 if dim == 10 else 1], fits[0], [points])
        for name in ("t", "gh"):
            print(f"  {warm_fits(family[name])[0] / ours:.1f} times the Gaussian fit")
    for label, rho, quantizer, ladder in OTHER_CASES:
        ours, samples, fits = warm_fits(laws(autoregressive(10, rho))["gaussian"], quantizer)
        compare(label, ours, samples[:1], fits[0], ladder)


if __name__ == "__main__":
    main()
