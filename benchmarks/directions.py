"""Direction finding by MUSIC from quantized complex samples: 8 sensors, 2 sources, 500 snapshots.

    python benchmarks/directions.py [DEGREES DEGREES]

The sources are at -10 and 15 degrees unless given. Errors are root mean square degrees, and a
ratio's ± is its simulation error. The bound is Cramér and Rao's, for two sources in white noise.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from efficiency import ratio
from experiments import show

import qmix
from qmix import baselines

SENSORS, SNAPSHOTS, REPEATS = 8, 500, 60
ANGLES = np.sort(np.array(sys.argv[1:] or [-10, 15], float))
GRID = np.linspace(-60, 60, 24_001)
ACCURACY = 0.5
"""At 20 dB the scatter is nearly singular, and the default would take ten times as long."""


def steering(angles):
    xp = angles.__array_namespace__()
    return xp.exp(1j * np.pi * np.arange(SENSORS)[:, None] * xp.sin(xp.radians(angles)))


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


@jax.jit
def scores(parameters, data):
    """Of each row, in the two angles and the logarithms of the two powers."""

    def log_masses(parameters):
        paths = steering(parameters[:2]) * jnp.exp(parameters[2:] / 2)
        h = paths @ paths.conj().T + np.eye(SENSORS)
        scatter = jnp.block([[h.real, -h.imag], [h.imag, h.real]])
        return qmix.Gaussian(loc=np.zeros(2 * SENSORS), scatter=scatter).log_mass(data, points=512)

    return jax.jacfwd(log_masses)(parameters)


def bound(decibels):
    sign = qmix.Quantizer.sign()
    data = sign.boxes(sign(np.concatenate([snapshots(decibels, seed) for seed in range(20)])))
    found = np.asarray(scores(np.append(ANGLES, [np.log(10) * decibels / 10] * 2), data), float)
    return np.diagonal(np.linalg.inv(SNAPSHOTS * np.cov(found.T)))[:2].mean() ** 0.5


def one_bit(decibels):
    sign, errors = qmix.Quantizer.sign(), []
    for seed in range(REPEATS):
        codes = sign(snapshots(decibels, seed))
        fits = [
            fitted_error(qmix.Gaussian, sign.boxes(codes), s)
            for s in (qmix.Toeplitz(), qmix.Factor(2))
        ]
        errors.append([squared_error(np.asarray(baselines.arcsine(codes))), *fits])
    return [*compared(decibels, *np.transpose(errors)), bound(decibels)]


def heavy_tails(decibels):
    errors = []
    for seed in range(REPEATS):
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
    share = "squared error, as a share"
    show([heavy_tails(-5)], "dB, 2 bits, t(3) noise", "Gaussian fit", "t fit", share)
    headers = ("dB, 1 bit", "arcsine", "Toeplitz", share, "Factor(2)", share, "bound")
    show([one_bit(level) for level in (-5, 0, 5, 10, 15, 20)], *headers)
