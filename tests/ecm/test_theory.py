"""The Cramér-Rao bound and the rate of convergence, against closed forms."""

import jax
import numpy as np
import pytest
from scipy import stats

import qmix
from tests.support import LAWS, fresh, quantize, simulate

CUTS = np.array([-1.0, 0.2, 1.5])


def scalar_bound(law, parameters, cuts=CUTS):
    def shares(p):
        return np.diff(law(*p).cdf(cuts), prepend=0, append=1)

    steps = 1e-5 * np.eye(len(parameters))
    slopes = np.array([shares(parameters + s) - shares(parameters - s) for s in steps]) / 2e-5
    return np.diagonal(np.linalg.inv(slopes / shares(parameters) @ slopes.T))


def test_the_bound_for_a_t_law_matches_scipy_with_its_slope_in_the_thresholds(x64):
    def exact(shift):
        return scalar_bound(
            lambda m, v, df: stats.t(df, m, v**0.5), np.array([0.3, 2, 4]), CUTS * shift
        )

    def ours(shift):
        law = qmix.StudentT(loc=0.3, scatter=2.0, df=4.0)
        variance = qmix.cramer_rao(law, qmix.Quantizer(CUTS * shift), 10).variance
        return jax.numpy.array([variance.loc[0], variance.scatter[0, 0], variance.df]) * 10

    value, slope = jax.jvp(ours, (1.0,), (1.0,))
    np.testing.assert_allclose(value, exact(1), rtol=1e-5)
    np.testing.assert_allclose(slope, (exact(1.001) - exact(0.999)) / 0.002, rtol=1e-3)


def test_one_bit_pins_the_scale_and_bounds_the_correlation_as_the_arcsine_law_does():
    law = qmix.Gaussian(loc=np.full(2, 1e6), scatter=[[4, 1.2], [1.2, 1]])
    bound = qmix.cramer_rao(law, qmix.Quantizer.sign(1e6), 100, fixed="loc")
    expected = (1 - 0.36) * (np.pi**2 / 4 - np.arcsin(0.6) ** 2) / 100
    assert bound.variance.correlation[0, 1] == pytest.approx(expected, rel=1e-3)
    assert bound.stderr.scatter[0, 0] == bound.stderr.loc[0] == 0


def test_what_the_cells_cannot_tell_has_an_infinite_bound():
    bound = qmix.cramer_rao(qmix.StudentT(loc=0.0, scatter=1.0, df=4.0), qmix.Quantizer([-1, 1]), 1)
    assert np.isinf([bound.variance.df, bound.variance.scatter[0, 0]]).all()
    assert np.isfinite(bound.variance.loc[0])


def test_many_cells_are_sampled_and_a_structure_lowers_the_bound():
    law = qmix.Gaussian(loc=np.zeros(2), scatter=[[1, 0.5], [0.5, 1]])
    bound = qmix.cramer_rao(law, qmix.Quantizer.uniform(10, -6, 6), 1, structure=qmix.Toeplitz())
    np.testing.assert_allclose(bound.variance.loc, 1, rtol=0.05)
    np.testing.assert_allclose(bound.variance.scatter, 1.25, rtol=0.08)


@pytest.mark.slow
def test_the_bound_of_a_gh_law_is_what_a_large_fit_reports():
    law, quantizer = fresh("nig"), qmix.Quantizer(np.arange(-3.0, 4))
    result = qmix.fit(type(law), quantizer.boxes(quantizer(simulate(law, 200_000))))
    bound = qmix.cramer_rao(result.model, quantizer, 200_000)
    for name, error in bound.stderr.items():
        np.testing.assert_allclose(error, getattr(result.stderr, name), rtol=0.05, atol=1e-9)


def test_the_rate_for_a_mean_is_the_share_of_information_that_is_missing():
    data = quantize(simulate(qmix.Gaussian(loc=0.4, scatter=1.0), 1000), [0.0])
    result = qmix.fit(qmix.Gaussian, data, fixed={"scatter": 1.0})
    mean, rates = result.model.loc[0], qmix.convergence_rate(result, data)
    kept = stats.norm.pdf(mean) ** 2 / (stats.norm.cdf(mean) * stats.norm.sf(mean))
    np.testing.assert_allclose(rates, [1 - kept, 1 - kept, 0, 0], atol=1e-4)


def test_an_ordinal_column_s_location_is_a_convention_and_has_no_rate(x64):
    data = qmix.Ordinal(np.digitize(simulate(LAWS["gaussian"], 100), [-0.3, 0.3]))
    result = qmix.fit(qmix.Gaussian, data)
    rates = qmix.convergence_rate(result, data)
    assert rates.loc == 0 and 0.1 < rates.scatter < 0.95
    assert rates.overall == pytest.approx(rates.scatter, abs=0.1)


def test_the_overall_rate_is_the_one_that_plain_steps_show(x64):
    model, data = fresh("gaussian"), quantize(simulate(LAWS["gaussian"], 100), [-0.3, 0.3])
    plan, path = qmix.make_plan(model, data, points=64), []
    for _ in range(120):
        model = qmix.ecm_step(model, data, plan)[0]
        path.append(np.asarray(model.scatter))
    moves = np.linalg.norm(np.diff(path, axis=0), axis=(1, 2))
    rates = qmix.convergence_rate(model, data, plan)
    assert 1 - rates.overall == pytest.approx(1 - moves[-1] / moves[-2], rel=0.1)
