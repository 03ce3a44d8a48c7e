import numpy as np
import pytest
from scipy import stats

from qmix import Boxes, Gaussian, StudentT
from tests.support import LAWS, mixing_law

pytestmark = pytest.mark.usefixtures("x64")

LOWER = np.array([[-1, 0.5], [0.3, -np.inf], [1.0, -1], [-np.inf, 0]])
UPPER = np.array([[0.5, 2], [np.inf, 0.2], [1.0, np.inf], [np.inf, 1]])


def rule(lower, upper):
    if lower == upper:
        return np.array([lower]), np.ones(1)
    nodes, weights = np.polynomial.legendre.leggauss(120)
    a, b = np.arcsinh(np.clip([lower, upper], -500, 500))
    t = a + (b - a) * (nodes + 1) / 2
    return np.sinh(t), weights * np.cosh(t) * (b - a) / 2


def by_quadrature(law, lower, upper):
    """A product rule over both coordinates and log z, with SciPy's densities."""
    (x, wx), (y, wy) = rule(lower[0], upper[0]), rule(lower[1], upper[1])
    points = np.stack(np.meshgrid(x, y, indexing="ij"), -1).reshape(-1, 2)
    mixing = mixing_law(law)
    z = np.ones(1) if mixing is None else np.exp(np.arange(-6, 12, 0.2))
    prior = np.ones(1) if mixing is None else mixing.pdf(z) * z
    residuals = (points[:, None] - law.loc - z[:, None] * getattr(law, "skew", 0)) / np.sqrt(z)[
        :, None
    ]
    density = stats.multivariate_normal(cov=law.scatter).pdf(residuals).reshape(-1, len(z))
    mass = np.outer(wx, wy).reshape(-1, 1) * density * prior / z
    mass /= mass.sum()
    mean = mass.sum(1) @ points
    covariance = (points - mean).T * mass.sum(1) @ (points - mean)
    return mean, covariance, mass.sum(0) @ z, mass.sum(0) @ (1 / z)


@pytest.mark.parametrize("name", LAWS)
def test_moments_match_quadrature(name):
    moments = LAWS[name].moments(Boxes(LOWER, UPPER), points=16384)
    for row in range(len(LOWER)):
        for value, expected in zip(moments, by_quadrature(LAWS[name], LOWER[row], UPPER[row])):
            np.testing.assert_allclose(value[row], expected, rtol=2e-3, atol=5e-4)


def test_far_tails_keep_their_variance():
    moments = Gaussian(loc=0, scatter=1).moments(Boxes([40, 1000, -1001], [41, 1001, -1000]))
    assert moments.mean[0, 0] == pytest.approx(40.0249688472, rel=1e-10)
    expected = [6.22668378591e-4, 9.9999400005e-7, 9.9999400005e-7]
    np.testing.assert_allclose(moments.covariance.ravel(), expected, rtol=1e-7)


def test_a_moment_that_does_not_exist_is_nan():
    moments = StudentT(loc=0, scatter=1, df=1.5).moments(Boxes([0, 0, 2], [np.inf, 1, 2]))
    np.testing.assert_array_equal(np.isnan(moments.covariance.ravel()), [True, False, False])
    assert moments.mean[0, 0] == pytest.approx(
        stats.t(1.5).expect(lb=0, conditional=True), rel=1e-4
    )
    assert moments.mixing_inverse_mean[2] == pytest.approx(2.5 / 5.5)
