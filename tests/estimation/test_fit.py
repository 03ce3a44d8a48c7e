import json
import pickle

import jax
import numpy as np
import pytest
from scipy import optimize, stats

import qmix
from qmix import Boxes, Gaussian, StudentT
from tests.support import EXAMPLES, LAWS, SCATTER, quantize, simulate


def in_errors(result, other):
    """The root mean square difference between two fits, in standard errors."""
    errors = [np.ravel(getattr(result.stderr, name)) for name in vars(result.model)]
    gaps = [
        np.ravel(value - getattr(other.model, name)) for name, value in vars(result.model).items()
    ]
    errors, gaps = np.concatenate(errors), np.concatenate(gaps)
    return np.sqrt(np.mean((gaps[errors > 0] / errors[errors > 0]) ** 2))


def test_exact_gaussian_rows_have_closed_forms():
    x = simulate(LAWS["gaussian"], 200)
    result, scatter = qmix.fit(Gaussian, Boxes.exact(x)), np.cov(x.T, bias=True)
    np.testing.assert_allclose(result.model.scatter, scatter, rtol=1e-6)
    variances = np.diagonal(scatter)
    np.testing.assert_allclose(result.stderr.loc, np.sqrt(variances / 200), rtol=1e-5)
    np.testing.assert_allclose(
        result.stderr.scatter**2, (scatter**2 + np.outer(variances, variances)) / 200, rtol=1e-5
    )
    rho = result.model.correlation[0, 1]
    assert result.stderr.correlation[0, 1] == pytest.approx((1 - rho**2) / np.sqrt(200), rel=1e-4)
    log_likelihood = stats.multivariate_normal(x.mean(0), scatter).logpdf(x).sum()
    assert result.aic == pytest.approx(10 - 2 * log_likelihood)
    assert result.bic == pytest.approx(5 * np.log(200) - 2 * log_likelihood)


@pytest.mark.parametrize("family", [StudentT, qmix.SkewT])
def test_nearly_collinear_exact_rows_give_the_fit_of_their_linear_map(family):
    x, squeeze = simulate(LAWS["t"], 500), np.array([[1, 1], [0, 1e-4]])
    plain, squeezed = (qmix.fit(family, Boxes.exact(rows)) for rows in (x, x @ squeeze))
    assert squeezed.converged
    assert squeezed.model.df == pytest.approx(plain.model.df, rel=1e-3)
    assert squeezed.log_likelihood == pytest.approx(plain.log_likelihood + 500 * np.log(1e4))


def test_macdonells_table():
    result = qmix.fit(StudentT, qmix.read(EXAMPLES / "macdonell_1902.csv", weights="weight"))
    assert result.log_likelihood == pytest.approx(-15586.52095, abs=0.003)
    assert result.model.df == pytest.approx(31.625, abs=0.1)
    assert result.stderr.df == pytest.approx(9.2135, rel=0.01)


def test_one_censored_column_matches_scipy():
    x = stats.t(4, 1, 2).rvs(300, random_state=0)
    result = qmix.fit(StudentT, Boxes(np.where(x < 0, -np.inf, x), np.maximum(x, 0)))

    def loss(p):
        law = stats.t(*p)
        return -law.logpdf(x[x >= 0]).sum() - (x < 0).sum() * law.logcdf(0)

    direct = optimize.minimize(loss, [4, 1, 2], method="Nelder-Mead", tol=1e-9)
    found = [result.model.df, result.model.loc[0], np.sqrt(result.model.scatter[0, 0])]
    np.testing.assert_allclose(found, direct.x, rtol=1e-4)
    assert result.log_likelihood == pytest.approx(-direct.fun, abs=1e-6)


def test_exact_and_censored_rows_together_match_scipy():
    x = simulate(LAWS["gaussian"], 3000)
    low = x[:, 1] < -1
    upper = np.c_[x[:, 0], np.maximum(x[:, 1], -1)]
    result = qmix.fit(
        Gaussian, Boxes(np.where(low[:, None] & [False, True], -np.inf, upper), upper)
    )

    def loss(p):
        given = stats.norm(p[2] + p[3] * x[:, 0], p[4])
        second = np.where(low, given.logcdf(-1), given.logpdf(x[:, 1]))
        return -(stats.norm(*p[:2]).logpdf(x[:, 0]) + second).sum()

    direct = optimize.minimize(loss, [0, 1, 0, 0.5, 1])
    assert result.log_likelihood == pytest.approx(-direct.fun, abs=0.005)
    assert result.model.scatter[0, 1] == pytest.approx(direct.x[3] * direct.x[1] ** 2, abs=1e-4)


def test_cell_probabilities_as_weights_return_the_law():
    law, quantizer = LAWS["gaussian"], qmix.Quantizer.uniform(4, -6, 6)
    codes = np.indices((16, 16)).reshape(2, -1).T
    shares = np.exp(np.asarray(law.log_mass(quantizer.boxes(codes)), float))
    result = qmix.fit(Gaussian, quantizer.boxes(codes, shares))
    assert result.converged
    np.testing.assert_allclose(result.model.scatter, SCATTER, atol=5e-4)


def test_one_bit_is_pinned_column_by_column():
    x = simulate(LAWS["gaussian"], 4000)
    cuts = [[0.5, np.inf, np.inf], [-1, 0, 1]]
    result = qmix.fit(Gaussian, quantize(x, cuts))
    assert result.converged and result.model.scatter[0, 0] == 1 and result.stderr.scatter[0, 0] == 0
    assert "column 0" in result.notes[0] and "column 1" not in result.notes[0]
    assert abs(result.model.scatter[1, 1] - 1.5) < 3 * result.stderr.scatter[1, 1]

    dither = np.random.default_rng(1).uniform(-2, 2, (4000, 2, 1))
    for data, fixed in ((quantize(x, dither), None), (quantize(x, [1.0]), {"loc": [0.2, -0.1]})):
        result = qmix.fit(Gaussian, data, fixed=fixed)
        assert result.converged and not result.notes
        assert (np.abs(result.model.scatter - SCATTER) < 3.5 * result.stderr.scatter).all()


def test_results_follow_units_and_ignore_order():
    data = quantize(simulate(LAWS["skew-t"], 3000))
    result = qmix.fit(qmix.SkewT, data)
    scale, origin = np.array([1e-3, 1e4]), np.array([1e6, -7])
    moved = qmix.fit(qmix.SkewT, Boxes(data.lower * scale + origin, data.upper * scale + origin))
    np.testing.assert_allclose((moved.model.loc - origin) / scale, result.model.loc, atol=1e-3)
    np.testing.assert_allclose(moved.stderr.skew / scale, result.stderr.skew, rtol=0.01)
    assert moved.log_likelihood == pytest.approx(result.log_likelihood, abs=0.01)
    mirrored = qmix.fit(qmix.SkewT, Boxes(data.lower[::-1, ::-1], data.upper[::-1, ::-1]))
    assert (np.abs(mirrored.model.skew[::-1] - result.model.skew) < 0.1 * result.stderr.skew).all()
    assert qmix.fit(qmix.SkewT, data).model.df == result.model.df


def test_a_huge_bound_is_as_good_as_an_infinite_one():
    data = quantize(simulate(LAWS["gaussian"], 500), [-1, 0, 1])
    clipped = Boxes(np.maximum(data.lower, -1e30), np.minimum(data.upper, 1e30))
    assert in_errors(qmix.fit(Gaussian, data), qmix.fit(Gaussian, clipped)) < 0.01


def test_weights_count_rows():
    data = quantize(simulate(LAWS["gaussian"], 500))
    once, thrice, shares = (
        qmix.fit(Gaussian, Boxes(data.lower, data.upper, np.full(500, weight)))
        for weight in (1, 3, 1 / 500)
    )
    for result, weight in ((thrice, 3), (shares, 1 / 500)):
        assert result.converged and in_errors(once, result) < 0.02
        assert result.log_likelihood == pytest.approx(weight * once.log_likelihood, rel=1e-5)
        np.testing.assert_allclose(result.stderr.loc * np.sqrt(weight), once.stderr.loc, rtol=0.01)


@pytest.mark.parametrize(
    ("law", "thresholds"),
    [
        (
            Gaussian(
                loc=np.zeros(12), scatter=0.9 ** np.abs(np.arange(12) - np.arange(12)[:, None])
            ),
            [0.3],
        ),
        (StudentT(loc=np.zeros(5), scatter=0.5 + 0.5 * np.eye(5), df=3), np.linspace(-6, 6, 255)),
    ],
)
def test_the_integration_error_is_true(law, thresholds):
    data = quantize(simulate(law, 5000), thresholds)
    result = qmix.fit(type(law), data)
    refit = qmix.fit(type(law), data, accuracy=0.02, key=jax.random.key(1))
    assert result.converged and result.integration_error <= 0.1 and refit.integration_error <= 0.02
    assert in_errors(refit, result) < min(0.15, 2 * result.integration_error + 0.02)
    assert (
        abs(result.log_likelihood - refit.log_likelihood)
        < 4 * np.hypot(result.log_likelihood_error, refit.log_likelihood_error) + 0.01
    )


def test_starts_solvers_and_held_values_reach_the_same_maximum():
    data = quantize(simulate(LAWS["t"], 1000))
    result = qmix.fit(StudentT, data, fixed={"df": 5})
    assert result.model.df == 5 and result.stderr.df == 0 and result.parameter_count == 5
    far = StudentT(loc=[100, 0], scatter=1e-4 * np.eye(2), df=5)
    assert in_errors(result, qmix.fit(far, data, fixed=["df"])) < 0.02
    assert (
        in_errors(result, qmix.fit(StudentT, data, fixed={"df": 5}, solver=qmix.Squarem())) < 0.02
    )


def test_the_mixing_scale_is_reported_with_unit_mean():
    model = qmix.fit(qmix.NormalInverseGaussian, Boxes.exact(simulate(LAWS["nig"], 1000))).model
    assert model.delta == pytest.approx(model.gamma)


def test_a_saved_fit_far_from_the_origin_loads_whole(tmp_path):
    data = Boxes.rounded(np.round(1e6 + 0.05 * simulate(LAWS["t"], 500), 2), 0.01, names=["a", "b"])
    result, path = qmix.fit(StudentT, data), tmp_path / "fit.json"
    result.save(path)
    json.loads(path.read_text(), parse_constant=pytest.fail)
    for loaded in (qmix.load(path), pickle.loads(pickle.dumps(result))):
        assert str(loaded) == str(result) and loaded.to_dict() == result.to_dict()
        np.testing.assert_array_equal(loaded.parameter_covariance, result.parameter_covariance)
        assert not jax.config.jax_enable_x64
        assert loaded.model.log_mass(data).sum() == pytest.approx(result.log_likelihood, abs=0.02)


def test_a_file_of_format_version_1_opens():
    result = qmix.load(EXAMPLES.parent / "tests" / "estimation" / "version_1.json")
    assert result.names == ("PID", "vote") and result.coef.shape == (1, 2)
    assert result.stderr.thresholds[0].shape == (6,) and "threshold[vote: 0 | 1]" in str(result)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1]", "not a fit"),
        ("\x80", "not a file"),
        ('{"format":"qmix","kind":"fit","version":9}', "version 9"),
        ('{"format":"qmix","kind":"fit","version":1}', "damaged"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "other").write_text(text)
    with pytest.raises(ValueError, match=message):
        qmix.load(tmp_path / "other")


def test_progress_is_shown_on_request(capsys):
    qmix.fit(Gaussian, Boxes.exact(simulate(LAWS["gaussian"], 50)), progress=True)
    assert "fitting" in capsys.readouterr().err
