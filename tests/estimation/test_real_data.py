"""Default fits against other tools' answers. The data are not ours to ship: see QMIX_CASES."""

import numpy as np
import pytest

import qmix
from tests.support import real_case, troubled_fit

ROLES = {
    "crimtab_binned": {"weights": "weight"},
    "eustock_binned": {"weights": "weight"},
    "tobin": {"covariates": ["age", "quant"]},
    "tce_regression": {"covariates": ["PopDensity", "PctIndLU", "Depth"]},
}
FAMILIES = {
    "gaussian": qmix.Gaussian,
    "student_t": qmix.StudentT,
    "skew_t": qmix.SkewT,
    "nig": qmix.NormalInverseGaussian,
    "gh": qmix.GeneralizedHyperbolic,
}
FIELDS = {"mu": "loc", "Sigma": "scatter", "xi": "skew", "nu": "df"}


def assert_agrees(estimate, error, expected, expected_error=None):
    assert (np.abs(np.asarray(estimate) - expected) <= 0.05 * np.asarray(error) + 1e-12).all()
    if expected_error is not None:
        np.testing.assert_allclose(error, expected_error, rtol=0.05)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *(("crimtab_binned", name) for name in ("gaussian", "student_t")),
        *(("eustock_binned", name) for name in ("gaussian", "student_t", "skew_t", "nig")),
        *(
            ("eustock", name)
            for name in ("gaussian", "student_t", "skew_t_direct", "nig_direct", "gh_direct")
        ),
        ("heron_lead", "gaussian"),
        ("la_paloma", "gaussian"),
    ],
)
def test_multivariate(case, name):
    data, fits = real_case(case, **ROLES.get(case, {}))
    result, expected = qmix.fit(FAMILIES[name.removesuffix("_direct")], data), fits[name]
    assert result.log_likelihood == pytest.approx(expected["loglik"], abs=0.05)
    fields = FIELDS if "mu" in expected else {"mean": "loc", "covariance": "scatter"}
    for key, field in fields.items():
        if key in expected:
            # That reference scales z to mean 1.
            factor = (
                1 - 2 / expected["nu"] if name == "skew_t_direct" and key in ("Sigma", "xi") else 1
            )
            estimate, error = getattr(result.model, field), getattr(result.stderr, field)
            assert_agrees(
                estimate, error, factor * np.array(expected[key]), expected.get(f"{key}_se")
            )
    if hasattr(result.model, "delta"):
        assert_agrees(result.model.delta, result.stderr.delta, np.sqrt(expected["gig"]["chi"]))


@pytest.mark.parametrize("case", ["pyrene_nondetects", "tobin", "tce_regression"])
@pytest.mark.parametrize("name", ["gaussian", "t_nu4", "t_nu_profiled"])
def test_censored_regression(case, name):
    data, fits = real_case(case, **ROLES.get(case, {}))
    expected = fits[name]
    if name == "t_nu_profiled":
        fit = troubled_fit if case == "tobin" else qmix.fit
        result = fit(qmix.StudentT, data)
        assert result.log_likelihood == pytest.approx(expected["loglik"], abs=0.005)
        if case == "tobin":
            assert result.status == "boundary"
        else:
            assert_agrees(result.model.df, result.stderr.df, expected["nu"])
    result = (
        qmix.fit(qmix.StudentT, data, fixed={"df": expected["nu"]})
        if expected["nu"]
        else qmix.fit(qmix.Gaussian, data)
    )
    variance = result.model.scatter[0, 0]
    estimates = [*result.model.loc, *result.coef[:, 0], np.sqrt(variance)]
    np.testing.assert_allclose(estimates, [*expected["coef"], expected["scale"]], rtol=1e-4)
    errors = [
        *result.stderr.loc,
        *result.stderr.coef[:, 0],
        result.stderr.scatter[0, 0] / variance / 2,
    ]
    np.testing.assert_allclose(errors, [*expected["coef_se"], expected["log_scale_se"]], rtol=0.01)
    assert result.log_likelihood == pytest.approx(expected["loglik"], abs=1e-4)


@pytest.mark.parametrize("case", ["bfi_agree", "lsat6", "housing_table", "occupational_status"])
def test_polychoric(case):
    data, fits = real_case(case, ordinal=True, weights=None if case == "bfi_agree" else "weight")
    result, expected = qmix.fit(qmix.Gaussian, data), fits["full_ml"]
    assert result.log_likelihood == pytest.approx(expected["loglik"], abs=0.05)
    for name in ("correlation", "thresholds"):
        assert_agrees(
            getattr(result.estimates, name),
            getattr(result.stderr, name),
            expected[name],
            expected[f"{name}_se"],
        )


def test_ordered_probit():
    terms = ["InflMedium", "InflHigh", "TypeApartment", "TypeAtrium", "TypeTerrace", "ContHigh"]
    data, fits = real_case("housing_probit", ordinal="Sat", weights="weight", covariates=terms)
    result, expected = qmix.fit(qmix.Gaussian, data), fits["probit"]
    assert result.log_likelihood == pytest.approx(expected["loglik"], abs=1e-4)
    for name in ("coef", "thresholds"):
        np.testing.assert_allclose(np.ravel(getattr(result, name)), expected[name], rtol=1e-4)
        np.testing.assert_allclose(
            np.ravel(getattr(result.stderr, name)), expected[f"{name}_se"], rtol=0.01
        )
