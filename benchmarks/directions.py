"""Direction finding by MUSIC from quantized complex samples: 8 sensors, 2 sources, 500 snapshots.

    python benchmarks/directions.py [REPEATS]

Errors are root mean square degrees. A ratio's ± is its simulation error.
"""

import sys
import warnings

import numpy as np
from efficiency import ratio
from experiments import show

import qmix
from qmix import baselines

SENSORS, SNAPSHOTS, ANGLES = 8, 500, np.array([-10.0, 15.0])
GRID = np.linspace(-60, 60, 24_001)
ACCURACY = 0.5
"""At 20 dB the scatter is nearly singular, and the default would take ten times as long."""


def steering(angles):
    return np.exp(1j * np.pi * np.arange(SENSORS)[:, None] * np.sin(np.radians(angles)))


def squared_error(scatter):
    noise = np.linalg.eigh(scatter)[1][:, : -len(ANGLES)]
    null = (abs(noise.conj().T @ steering(GRID)) ** 2).sum(0)
    dips = 1 + np.flatnonzero((null[1:-1] < null[:-2]) & (null[1:-1] < null[2:]))
    return np.mean((np.sort(GRID[dips[np.argsort(null[dips])[:2]]]) - ANGLES) ** 2)


def snapshots(decibels, seed, df=None):
    rng = np.random.default_rng(seed)
    sources, noise = (rng.normal(size=(SNAPSHOTS, n, 2)) @ [1, 1j] / 2**0.5 for n in (2, SENSORS))
    if df:
        noise = noise * np.sqrt(df / rng.chisquare(df, (SNAPSHOTS, 1)))
    return 10 ** (decibels / 20) * sources @ steering(ANGLES).T + noise


def fitted_error(family, data, structure):
    fit = qmix.fit(family, data, structure=structure, fixed={"loc": 0.0}, accuracy=ACCURACY)
    return squared_error(fit.hermitian_scatter)


def compared(label, reference, *others):
    cells = [[np.mean(errors) ** 0.5, ratio(errors, reference)] for errors in others]
    return [label, np.mean(reference) ** 0.5, *(cell for pair in cells for cell in pair)]


def one_bit(decibels, repeats):
    sign, errors = qmix.Quantizer.sign(), []
    for seed in range(repeats):
        codes = sign(snapshots(decibels, seed))
        fits = [
            fitted_error(qmix.Gaussian, sign.boxes(codes), s)
            for s in (qmix.Toeplitz(), qmix.Factor(2))
        ]
        errors.append([squared_error(np.asarray(baselines.arcsine(codes))), *fits])
    return compared(decibels, *np.transpose(errors))


def heavy_tails(decibels, repeats):
    errors = []
    for seed in range(repeats):
        z = snapshots(decibels, seed, df=3)
        quantizer = qmix.Quantizer(np.array([-1, 0, 1]) * np.median(abs(z.real)) / 0.6745)
        data = quantizer.boxes(quantizer(z))
        errors.append(
            [
                fitted_error(family, data, qmix.Toeplitz())
                for family in (qmix.Gaussian, qmix.StudentT)
            ]
        )
    return compared(decibels, *np.transpose(errors))


if __name__ == "__main__":
    warnings.simplefilter("ignore", qmix.FitWarning)  # at high ratios the maximum is on a boundary
    count, squares = int(sys.argv[1]) if len(sys.argv) > 1 else 24, "squared error, as a share"
    show([heavy_tails(-5, 2 * count)], "dB, 2 bits, t(3) noise", "Gaussian fit", "t fit", squares)
    show(
        [one_bit(level, count) for level in (-5, 0, 5, 10, 15, 20)],
        "dB, 1 bit",
        "arcsine",
        "Toeplitz",
        squares,
        "Factor(2)",
        squares,
    )
