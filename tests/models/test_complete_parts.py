"""The scalar E-step and the half-sweep, against SciPy and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import qmix
from qmix.models import sweep
from qmix.models.noise import expect, make_noise

LOWER = np.array([-np.inf, -1.0, 0.3, 2.0, 0.7, -np.inf, 12.0])
UPPER = np.array([-2.0, 0.5, 0.3, np.inf, 0.7001, np.inf, 13.0])
M = np.array([0.5, 0.2, -1.0, -1.0, 0.0, 3.0, 0.0])
UNIT = {"loc": 0.1, "scatter": 1.44}
LAWS = [
    (qmix.Gaussian(**UNIT), stats.norm(0.1, 1.2)),
    (qmix.StudentT(**UNIT, df=3.0), stats.t(3, 0.1, 1.2)),
    (
        qmix.NormalInverseGaussian(**UNIT, skew=0.6, delta=1.0, gamma=1.0),
        stats.norminvgauss(np.hypot(1, 0.5), 0.5, 0.1, 1.2),
    ),
]


def log_mass_of(law, m):
    def mass(low, high):
        return law.pdf(low) if low == high else integrate.quad(law.pdf, low, high, epsabs=0)[0]

    return np.log([mass(*cell) for cell in zip(LOWER - m, UPPER - m)])


@pytest.mark.parametrize(("model", "law"), LAWS)
def test_the_e_step_matches_scipy(model, law):
    with jax.enable_x64(True):
        found = jax.jit(lambda model: expect(make_noise(model), LOWER, UPPER, M))(model)
    below, at, above = (log_mass_of(law, M + step) for step in (-0.01, 0, 0.01))
    np.testing.assert_allclose(found.log_mass, at, atol=2e-3)
    np.testing.assert_allclose(found.slope, (above - below) / 0.02, atol=5e-3)
    np.testing.assert_allclose(found.curvature, (2 * at - above - below) / 1e-4, atol=1e-2)


def test_an_exact_value_has_the_weight_of_t_regression():
    x = jnp.array([0.0, 1.0, -8.0, 50.0])
    found = expect(make_noise(qmix.StudentT(loc=0.0, scatter=1.0, df=3.0)), x, x, 0 * x)
    np.testing.assert_allclose(found.precision, 4 / (3 + x * x), rtol=0.05)
    np.testing.assert_allclose(found.target(0 * x), x, rtol=1e-4)


def test_gradients_in_the_noise_are_right_in_float32():
    def total(df, scatter):
        noise = make_noise(qmix.StudentT(loc=0.1, scatter=scatter, df=df))
        cells = (jnp.asarray(a, jnp.float32) for a in (LOWER, UPPER, M))
        return expect(noise, *cells).log_mass.sum()

    def exact(df, scatter):
        return log_mass_of(stats.t(df, 0.1, scatter**0.5), M).sum()

    found = jax.jit(jax.grad(total, (0, 1)))(jnp.float32(3), jnp.float32(1.44))
    wanted = [exact(3.001, 1.44) - exact(2.999, 1.44), exact(3, 1.441) - exact(3, 1.439)]
    np.testing.assert_allclose(found, np.array(wanted) / 0.002, atol=5e-3)


def test_a_half_sweep_solves_each_rows_ridge_regression():
    rng = np.random.default_rng(0)
    weights, targets, other = rng.random((5, 9)), rng.normal(size=(5, 9)), rng.normal(size=(9, 3))
    covariance, prior = 0.1 * np.eye(3) * np.ones((9, 1, 1)), rng.normal(size=(5, 3))
    equations = sweep.dense_equations(weights, targets, sweep.Factors(other, covariance))
    factors, log_det = sweep.solve(sweep.with_prior(equations, 0.5, prior))
    for row, w in enumerate(weights):
        inverse = np.linalg.inv(other.T * w @ other + (0.1 * w.sum() + 0.5) * np.eye(3))
        mean = inverse @ (other.T @ (w * targets[row]) + 0.5 * prior[row])
        np.testing.assert_allclose(factors.mean[row], mean, atol=1e-5)
        np.testing.assert_allclose(factors.covariance[row], inverse, atol=1e-5)
        np.testing.assert_allclose(log_det[row], np.linalg.slogdet(inverse)[1], atol=1e-5)
