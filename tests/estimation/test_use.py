import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import qmix
from qmix import Boxes, Gaussian
from tests.support import LAWS, quantize, simulate


@pytest.fixture(scope="module")
def survey():
    """An ordinal column and an exact one, with a covariate and gaps."""
    rng = np.random.default_rng(0)
    age = rng.uniform(20, 70, 1500)
    latent = simulate(LAWS["gaussian"], 1500) - LAWS["gaussian"].loc + np.outer(age, [0.02, -0.01])
    frame = pd.DataFrame(
        {"grade": 10.0 * np.digitize(latent[:, 0], [0.3, 1.2]), "<b>x": latent[:, 1], "age": age}
    )
    frame.loc[:199, "grade"] = np.nan
    data = qmix.from_frame(frame, ordinal="grade", covariates="age")
    return frame, data, qmix.fit(Gaussian, data)


def test_a_polyserial_regression_recovers_the_truth(survey):
    result = survey[2]
    assert (np.abs(result.coef - [0.02, -0.01]) < 3 * result.stderr.coef).all()
    assert (np.abs(result.thresholds[0] - [0.3, 1.2]) < 3 * result.stderr.thresholds[0]).all()
    assert abs(result.model.scatter[0, 1] - 0.6) < 3 * result.stderr.scatter[0, 1]
    assert result.model.loc[0] == 0 and result.model.scatter[0, 0] == 1
    assert "coef[age, grade]" in str(result) and "threshold[grade: 0 | 10]" in str(result)
    assert "<b>" not in result._repr_html_() and "&lt;b&gt;x" in result._repr_html_()


def test_imputations_and_level_probabilities_have_closed_forms(survey):
    frame, data, result = survey
    center = result.model.loc + np.outer(frame.age, result.coef)
    (_, cross), (_, variance) = result.model.scatter
    mean = center[:, 0] + cross / variance * (frame["<b>x"].to_numpy() - center[:, 1])
    deviation = np.sqrt(1 - cross**2 / variance)
    edges = (np.r_[-np.inf, result.thresholds[0], np.inf] - mean[:, None]) / deviation
    level = (frame.grade[200:].to_numpy() // 10).astype(int)
    cell = stats.truncnorm(
        *(edges[np.arange(200, 1500), level + side] for side in (0, 1)), mean[200:], deviation
    )

    imputed = result.impute(data)
    assert imputed.names == ("grade", "<b>x")
    np.testing.assert_allclose(imputed.mean[:, 0], np.r_[mean[:200], cell.mean()], atol=1e-8)
    np.testing.assert_allclose(
        imputed.std[:, 0], np.r_[np.full(200, deviation), cell.std()], atol=1e-8
    )
    np.testing.assert_array_equal(imputed.mean[:, 1], frame["<b>x"])
    assert not imputed.std[:, 1].any()
    shares = result.level_probabilities(data)["grade"]
    np.testing.assert_allclose(
        shares, np.r_[np.diff(stats.norm.cdf(edges[:200])), np.eye(3)[level]], atol=1e-8
    )


def test_new_data_are_matched_by_name_and_label(survey):
    frame, data, result = survey
    assert result.score(data) == pytest.approx(result.log_likelihood, abs=0.01)
    top = frame.grade == 20
    other = qmix.from_frame(frame[top][["age", "<b>x", "grade"]], ordinal="grade", covariates="age")
    np.testing.assert_allclose(result.log_mass(other), result.log_mass(data)[top])
    with pytest.raises(ValueError, match=r"row 0, column 'grade'.*never saw"):
        result.score(qmix.from_frame(frame.assign(grade=5), ordinal="grade", covariates="age"))
    with pytest.raises(ValueError, match="1 covariates"):
        result.score(qmix.from_frame(frame, ordinal="grade", drop="age"))


@pytest.mark.parametrize("name", ["gaussian", "skew-t"])
def test_draws_are_inside_their_boxes_and_calibrated(name):
    x = simulate(LAWS[name], 3000)
    data = quantize(np.where(np.random.default_rng(1).random(x.shape) < 0.2, np.nan, x))
    draws = qmix.fit(type(LAWS[name]), data).draw(data, jax.random.key(0), 19)
    assert ((data.lower <= draws) & (draws < data.upper)).all()
    # The truth should rank among the draws like one more draw, also in a product of the columns.
    for view in (lambda v: v[..., 0], lambda v: v[..., 1], lambda v: v.prod(-1)):
        assert stats.chisquare(np.bincount((view(draws) < view(x)).sum(0))).pvalue > 0.001


def test_covariance_sandwich_and_intervals_match_least_squares():
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(12), rng.normal(size=12)]
    y = design @ [1, 2] + design[:, 1] * rng.normal(size=12)
    result = qmix.fit(Gaussian, Boxes.exact(y), covariates=design[:, 1])
    residual, bread = y - design @ np.linalg.lstsq(design, y)[0], np.linalg.inv(design.T @ design)
    assert result.parameter_names == ["loc[0]", "coef[0, 0]", "scatter[0, 0]"]
    np.testing.assert_allclose(
        result.parameter_covariance[:2, :2], bread * np.mean(residual**2), rtol=1e-4
    )
    white = np.sqrt(np.diagonal(bread @ (design.T * residual**2) @ design @ bread))
    np.testing.assert_allclose(
        [result.sandwich_stderr.loc[0], result.sandwich_stderr.coef[0, 0]], white, rtol=1e-4
    )
    intervals, reach = result.confidence_intervals(0.999), stats.norm.ppf([0.0005, 0.9995])
    np.testing.assert_allclose(
        intervals.coef[0, 0], result.coef[0, 0] + reach * result.stderr.coef[0, 0]
    )
    np.testing.assert_allclose(
        intervals.scatter[0, 0], np.mean(residual**2) * np.exp(reach * np.sqrt(2 / 12)), rtol=1e-4
    )


def test_intervals_for_a_correlation_are_fishers():
    result = qmix.fit(Gaussian, Boxes.exact(simulate(LAWS["gaussian"], 8)))
    fisher = np.arctanh(result.model.correlation[0, 1]) + np.array([-1.959964, 1.959964]) / np.sqrt(
        8
    )
    np.testing.assert_allclose(
        result.confidence_intervals().correlation[0, 1], np.tanh(fisher), rtol=1e-4
    )


def test_one_threshold_with_covariates_is_probit():
    rng = np.random.default_rng(0)
    x = rng.normal(2000, 5, 400)
    above = (x - 2000) / 5 + rng.normal(size=400) > 0.3
    pinned = qmix.fit(Gaussian, qmix.Quantizer.sign().boxes(above), covariates=x)
    ordinal = qmix.fit(Gaussian, qmix.Ordinal(above), covariates=x)
    assert pinned.model.scatter[0, 0] == 1 and "pinned" in pinned.notes[0]
    np.testing.assert_allclose(
        [pinned.coef[0, 0], -pinned.model.loc[0]],
        [ordinal.coef[0, 0], ordinal.thresholds[0][0]],
        rtol=1e-5,
    )


def test_compare_finds_the_family():
    comparison = qmix.compare(
        quantize(simulate(LAWS["t"], 3000)), families=[Gaussian, "t", "skew-t"]
    )
    assert list(comparison) == ["t", "skew-t", "gaussian"] and comparison.best is comparison["t"]
    assert comparison["skew-t"].log_likelihood > comparison["t"].log_likelihood
    assert [row["parameter_count"] for row in comparison.table] == [6, 8, 5]
    assert max(row["log_likelihood_error"] for row in comparison.table) < 0.05
    assert "BIC" in str(comparison)
