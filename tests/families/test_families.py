import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, stats

import qmix
from tests.support import LAWS, LOC, SCATTER, SKEW, mixing_law, quantize

POINTS = np.array([[0.0, 0.0], [3.0, -4.0], [-20.0, 1.0]])


@pytest.mark.parametrize("name", LAWS)
def test_density_matches_the_mixture_integral(x64, name):
    law, mixing = LAWS[name], mixing_law(LAWS[name])

    def given(z, x):
        return stats.multivariate_normal(LOC + z * getattr(law, "skew", 0), z * SCATTER).pdf(x)

    z = np.exp(np.arange(-8, 14, 0.1))
    expected = [
        given(1, x)
        if mixing is None
        else integrate.trapezoid([given(v, x) for v in z] * mixing.pdf(z) * z, dx=0.1)
        for x in POINTS
    ]
    np.testing.assert_allclose(law.log_prob(POINTS), np.log(expected), rtol=1e-8)
    assert law.log_prob(POINTS[0]).shape == ()


def test_a_gap_leaves_the_marginal_density(x64):
    log_mass = LAWS["t"].log_mass(qmix.Boxes.exact([[np.nan, 2.0], [np.nan, np.nan]]))
    np.testing.assert_allclose(log_mass, [stats.t(5, LOC[1], np.sqrt(1.5)).logpdf(2), 0], rtol=1e-9)


@pytest.mark.parametrize("name", [name for name in LAWS if name != "gaussian"])
def test_moments_and_samples(name):
    law, mixing = LAWS[name], mixing_law(LAWS[name])
    skew = getattr(law, "skew", np.zeros(2))
    np.testing.assert_allclose(law.mean, LOC + mixing.mean() * skew, rtol=1e-8)
    covariance = mixing.mean() * SCATTER + mixing.var() * np.outer(skew, skew)
    np.testing.assert_allclose(law.covariance, covariance, rtol=1e-8)
    x = law.sample(jax.random.key(0), 100_000)
    np.testing.assert_allclose(x.mean(0), law.mean, atol=0.02)
    np.testing.assert_allclose(np.cov(x.T), covariance, atol=0.06)


def test_samples_of_t_have_its_law():
    for df in (0.7, 4.0):
        x = qmix.StudentT(loc=0, scatter=1, df=df).sample(jax.random.key(0), 100_000)
        assert stats.kstest(x[:, 0], stats.t(df).cdf).pvalue > 0.001


def test_moments_that_do_not_exist_are_nan():
    cauchy = qmix.StudentT(loc=LOC, scatter=SCATTER, df=1)
    assert np.isnan(cauchy.mean).all() and np.isnan(cauchy.covariance).all()
    assert cauchy.correlation[0, 1] == pytest.approx(0.6 / np.sqrt(1.5))
    skewed = qmix.SkewT(loc=LOC, scatter=SCATTER, skew=SKEW, df=3)
    np.testing.assert_allclose(skewed.mean, LOC + 3 * SKEW)
    assert np.isnan(skewed.correlation).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"scatter": [[1, 2], [2, 1]]}, "positive definite"),
        ({"scatter": np.eye(3)}, "shape"),
        ({"df": 0}, "df must be"),
    ],
)
def test_invalid_parameters_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        qmix.StudentT(**{"loc": LOC, "scatter": SCATTER, "df": 3} | fields)


class Contaminated(qmix.AbstractFamily):
    share: jax.Array = qmix.shape_field(0.2, "probability")
    inflation: jax.Array = qmix.shape_field(4.0)

    def mixing(self):
        return qmix.Discrete([1.0, self.inflation], [1 - self.share, self.share])


def test_a_family_of_ones_own_is_fitted_saved_and_loaded(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal([0, 0], SCATTER, 5000) * np.where(rng.random((5000, 1)) < 0.1, 3, 1)
    result = qmix.fit(Contaminated, quantize(x, np.arange(-8, 9)))
    assert result.converged
    assert abs(result.model.share - 0.1) < 3 * result.stderr.share
    assert abs(result.model.inflation - 9) < 3 * result.stderr.inflation
    result.save(tmp_path / "own.json")
    assert qmix.load(tmp_path / "own.json").model.share == result.model.share

    def loss(p):
        density = (1 - p[2]) * stats.norm(p[0], p[1]).pdf(x[:, 0])
        return -np.log(density + p[2] * stats.norm(p[0], p[1] * p[3]).pdf(x[:, 0])).sum()

    direct = optimize.minimize(loss, [0, 1, 0.1, 3], method="Nelder-Mead", tol=1e-7)
    assert qmix.fit(Contaminated, qmix.Boxes.exact(x[:, 0])).log_likelihood == pytest.approx(
        -direct.fun, abs=1e-4
    )


class LogNormalMixing(qmix.AbstractMixing):
    center: jax.Array
    spread: jax.Array

    def log_density(self, s):
        return jax.scipy.stats.norm.logpdf(s, self.center, self.spread)


class NormalLogNormal(qmix.AbstractFamily):
    spread: jax.Array = qmix.shape_field(0.5)

    def mixing(self):
        return LogNormalMixing(jnp.zeros_like(self.spread), self.spread)


def test_a_continuous_mixing_law_needs_only_its_density():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000) * np.exp(rng.normal(size=3000) / 2)
    result = qmix.fit(NormalLogNormal, qmix.Boxes.exact(x))
    model, s = result.model, np.arange(-10, 10, 0.1)[:, None]
    joint = stats.norm(model.loc, np.sqrt(model.scatter * np.exp(s))).pdf(x) * stats.norm(
        0, model.spread
    ).pdf(s)
    assert result.log_likelihood == pytest.approx(np.log(0.1 * joint.sum(0)).sum(), abs=1e-4)
    assert abs(model.spread - 1) < 3 * result.stderr.spread
