"""Simulated data and reference cases for the tests."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

import qmix

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = ROOT / "examples"
CASES = Path(os.environ.get("QMIX_CASES", ROOT.parent / "shared" / "cases"))

LOC = np.array([0.2, -0.1])
SCATTER = np.array([[1.0, 0.6], [0.6, 1.5]])
SKEW = np.array([0.4, -0.2])
LAWS = {
    "gaussian": qmix.Gaussian(loc=LOC, scatter=SCATTER),
    "t": qmix.StudentT(loc=LOC, scatter=SCATTER, df=5.0),
    "skew-t": qmix.SkewT(loc=LOC, scatter=SCATTER, skew=SKEW, df=9.0),
    "hyperbolic": qmix.Hyperbolic(loc=LOC, scatter=SCATTER, skew=SKEW, delta=1.0, gamma=2.0),
    "nig": qmix.NormalInverseGaussian(loc=LOC, scatter=SCATTER, skew=SKEW, delta=1.0, gamma=1.0),
    "gh": qmix.GeneralizedHyperbolic(
        loc=LOC, scatter=SCATTER, skew=SKEW, lam=-1.0, delta=1.2, gamma=0.8
    ),
}


def fresh(name):
    """JAX 0.10 remembers an array that a float64 trace closed over, and then fails in float32."""
    return jax.tree.map(np.copy, LAWS[name])


def mixing_law(law):
    """z as a SciPy distribution, or None for a Gaussian."""
    if isinstance(law, qmix.Gaussian):
        return None
    if hasattr(law, "df"):
        return stats.invgamma(law.df / 2, scale=law.df / 2)
    return stats.geninvgauss(law.lam, law.delta * law.gamma, scale=law.delta / law.gamma)


def simulate(law, rows, seed=0):
    """Draws from SciPy and NumPy alone."""
    rng = np.random.default_rng(seed)
    mixing = mixing_law(law)
    z = 1.0 if mixing is None else mixing.rvs((rows, 1), random_state=rng)
    normal = rng.multivariate_normal(np.zeros(law.dim), law.scatter, rows, method="cholesky")
    return law.loc + z * getattr(law, "skew", 0) + np.sqrt(z) * normal


def quantize(x, thresholds=(-3, -2, -1, 0, 1, 2, 3)):
    quantizer = qmix.Quantizer(thresholds)
    return quantizer.boxes(quantizer(x))


def ordinal_table(counts):
    counts = np.asarray(counts)
    return qmix.Ordinal(np.indices(counts.shape).reshape(counts.ndim, -1).T, counts.ravel())


def troubled_fit(*arguments, **options):
    with pytest.warns(qmix.FitWarning):
        return qmix.fit(*arguments, **options)


def case_file(*parts):
    path = CASES.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"{path} is absent: set QMIX_CASES to the folder of reference cases")
    return path


def real_case(name, **roles):
    data = qmix.read(case_file("real", name, "data.csv"), **roles)
    return data, json.loads(case_file("real", name, "expected.json").read_text())["fits"]
