"""Is `integration_error` true? A default fit against a refit with another key and accuracy=0.02.

python benchmarks/accuracy.py [--million]
"""

import sys

import numpy as np
from common import QUARTILES, autoregressive, describe_machine, distance, laws, simulate, timed

import qmix


def problems():
    mild, sign = laws(autoregressive(10)), qmix.Quantizer.sign(0.3)
    if "--million" in sys.argv:
        yield "Gaussian, dim 10, 2 bits", mild["gaussian"], QUARTILES, 10**6
        yield (
            "Gaussian, dim 20, 1 bit, rho 0.9^k",
            laws(autoregressive(20, 0.9))["gaussian"],
            sign,
            10**6,
        )
        return
    factor = np.random.default_rng(0).normal(size=(20, 30))
    yield "Gaussian, dim 10, 2 bits", mild["gaussian"], QUARTILES, 10_000
    yield "Gaussian, dim 20, 2 bits", laws(autoregressive(20))["gaussian"], QUARTILES, 10_000
    yield "Gaussian, dim 20, 1 bit, rho 0.8", laws(0.8 + 0.2 * np.eye(20))["gaussian"], sign, 10_000
    yield (
        "Gaussian, dim 20, 1 bit, rho 0.9^k",
        laws(autoregressive(20, 0.9))["gaussian"],
        sign,
        10_000,
    )
    yield "Gaussian, dim 20, 1 bit, random", laws(factor @ factor.T / 30)["gaussian"], sign, 10_000
    yield "t(3), dim 10, 1 bit", mild["t"], qmix.Quantizer.sign(0.8), 10_000
    yield "t(3), dim 10, 2 bits", mild["t"], QUARTILES, 10_000
    yield "t(3), dim 10, 8 bits", mild["t"], qmix.Quantizer.uniform(8, -6, 6), 10_000
    yield "skew t, dim 10, 2 bits", mild["skew-t"], QUARTILES, 10_000
    yield "GH, dim 5, 2 bits", laws(autoregressive(5))["gh"], QUARTILES, 10_000
    yield "GH, dim 10, 2 bits", mild["gh"], QUARTILES, 10_000


def main():
    describe_machine()
    print("problem | rows | status | passes | seconds | claimed | measured | the same for log L")
    for seed, (label, law, quantizer, rows) in enumerate(problems()):
        data = simulate(law, quantizer, rows, seed)
        seconds, fit = timed(qmix.fit, type(law), data)
        exact = qmix.fit(type(law), data, accuracy=0.02, key=1)
        measured = distance(vars(fit.model), exact.model, exact.stderr)
        print(
            f"{label} | {rows} | {fit.status} | {fit.steps} | {seconds:.1f} | "
            f"{fit.integration_error:.3f} | {measured:.3f} | {fit.log_likelihood_error:.2g}, "
            f"{abs(fit.log_likelihood - exact.log_likelihood):.2g}",
            flush=True,
        )


if __name__ == "__main__":
    main()
