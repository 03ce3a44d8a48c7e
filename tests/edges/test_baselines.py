import jax
import numpy as np
import pytest
from scipy import optimize, stats

import qmix
from qmix import baselines

COVARIANCE = np.array([[1.0, 0.9, -0.3], [0.9, 1.5, 0.1], [-0.3, 0.1, 0.8]])
CORRELATION = COVARIANCE / np.sqrt(np.outer(np.diag(COVARIANCE), np.diag(COVARIANCE)))
KEY = jax.random.key(0)
ESTIMATORS = {
    "arcsine": (lambda x: baselines.arcsine(x > 0), CORRELATION),
    "hermite": (lambda x: baselines.hermite(x > np.array([0.5, -0.3, 0])), CORRELATION),
    "hermite, cut short": (lambda x: baselines.hermite(x > 0.4, terms=14), CORRELATION),
    "fixed threshold": (lambda x: baselines.fixed_threshold(x > 0.8, 0.8), COVARIANCE),
    "gaussian dither": (
        lambda x: baselines.gaussian_dither(
            baselines.quantize_gaussian_dither(KEY, x, 0.8, 0.5).signs, 0.8, 0.5
        ),
        COVARIANCE,
    ),
    "uniform dither": (
        lambda x: baselines.uniform_dither(baselines.quantize_uniform_dither(KEY, x, 4.5)),
        COVARIANCE,
    ),
    "adaptive dither": (
        lambda x: baselines.adaptive_dither(baselines.quantize_adaptive_dither(KEY, x)),
        COVARIANCE,
    ),
    "multi-bit": (
        lambda x: baselines.multi_bit(baselines.quantize_multi_bit(KEY, x, 1.0)),
        COVARIANCE,
    ),
    "parameter-free": (
        lambda x: baselines.parameter_free(baselines.quantize_parameter_free(KEY, x)),
        COVARIANCE,
    ),
}


def normal(rows, seed=0):
    return np.random.default_rng(seed).multivariate_normal(np.zeros(3), COVARIANCE, rows)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_each_estimator_is_consistent(name):
    estimator, truth = ESTIMATORS[name]
    errors = [
        np.sqrt(np.mean((jax.jit(estimator)(normal(n)) - truth) ** 2)) for n in (400, 1_000_000)
    ]
    assert errors[1] < min(errors[0] / 8, 0.025 if "dither" in name or "free" in name else 0.006)


def test_the_arcsine_law_takes_complex_signs():
    z = normal(100_000)[:, :2] + 1j * normal(100_000, 1)[:, :2]
    found = baselines.arcsine(qmix.Quantizer.sign()(z * [1, 1j]))
    np.testing.assert_allclose(found[0, 1], -1j * CORRELATION[0, 1], atol=0.01)


def test_dithered_samples_give_boxes_that_hold_the_values():
    x = normal(200).astype(np.float32)
    for seen in (
        baselines.quantize_adaptive_dither(KEY, x),
        baselines.quantize_multi_bit(KEY, x, 0.5),
    ):
        boxes = seen.boxes()
        assert ((boxes.lower <= x + 1e-6) & (x < boxes.upper + 1e-6)).all()


def test_pairwise_is_consistent_on_censored_exact_and_missing_entries():
    x = normal(4000) + 1
    lower, upper = np.where(x < 0.5, -np.inf, x), np.maximum(x, 0.5)
    lower[:, 2], upper[:, 2] = np.floor(x[:, 2]), np.floor(x[:, 2]) + 1
    lower[::5, 0] = upper[::5, 0] = np.nan
    found = baselines.pairwise(qmix.Boxes(lower, upper))
    np.testing.assert_allclose(found.correlation, CORRELATION, atol=0.03)
    margin = stats.norm.fit(stats.CensoredData.left_censored(upper[:, 1], x[:, 1] < 0.5))
    np.testing.assert_allclose([found.loc[1], found.covariance[1, 1] ** 0.5], margin, atol=2e-4)


def test_pairwise_on_ordinal_data_is_the_two_step_polychoric_correlation():
    codes = np.digitize(normal(500)[:, :2], [-0.5, 0.7])
    counts = np.histogram2d(*codes.T, 3)[0]
    edges = [
        stats.norm.ppf(np.append(0, np.cumsum(counts.sum(k))) / 500).clip(-9, 9) for k in (1, 0)
    ]
    grid = np.stack(np.meshgrid(*edges, indexing="ij"), -1)

    def loss(rho):
        below = stats.multivariate_normal(cov=[[1, rho], [rho, 1]]).cdf(grid)
        return -(counts * np.log(np.diff(np.diff(below, axis=0), axis=1))).sum()

    expected = optimize.minimize_scalar(loss, bounds=(0, 0.95)).x
    assert baselines.pairwise(qmix.Ordinal(codes)).correlation[0, 1] == pytest.approx(
        expected, abs=1e-3
    )


def test_input_that_would_mislead_is_refused():
    for call, message in [
        (lambda: baselines.arcsine([[0, 3]]), "row 0, column 1.*sign"),
        (lambda: baselines.arcsine([[np.nan, 1]]), "missing"),
        (lambda: baselines.hermite([[1, 1], [1, -1]]), "Column 0 has one sign"),
        (lambda: baselines.fixed_threshold([[1], [-1]], 0.0), "no variance"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
