import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, optimize, special, stats
from sklearn.decomposition import FactorAnalysis

import qmix
from qmix.ecm.structure import Structured, form_of
from tests.support import LAWS, quantize, real_case, simulate, troubled_fit

LOADINGS = np.array([[0.9, 0.1], [0.8, 0.3], [0.7, -0.4], [0.2, 0.9], [0.1, 0.7], [0.5, 0.5]])
FACTORS = LOADINGS @ LOADINGS.T + np.diag([0.3, 0.5, 0.4, 0.6, 0.3, 0.8])


def normal(scatter, rows, seed=0):
    return np.random.default_rng(seed).multivariate_normal(np.zeros(len(scatter)), scatter, rows)


def circular(hermitian, rows, seed=0):
    white = np.random.default_rng(seed).normal(size=(rows, len(hermitian), 2)) @ [1, 1j]
    return white @ np.linalg.cholesky(hermitian / 2).T


def hessian(function, at, step=1e-4):
    axes = step * np.eye(len(at))
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    return np.array(
        [[sum(s * t * function(at + s * a + t * b) for s, t in signs) for a in axes] for b in axes]
    ) / (4 * step**2)


def test_factors_of_exact_rows_match_scikit_learn():
    x = normal(FACTORS, 500) * [1, 10, 1, 1, 0.1, 1] + 3
    result = qmix.fit(qmix.Gaussian, qmix.Boxes.exact(x), structure=qmix.Factor(2))
    peer = FactorAnalysis(2, tol=1e-11, max_iter=10**5, svd_method="lapack").fit(x)
    np.testing.assert_allclose(result.model.scatter, peer.get_covariance(), rtol=1e-3)
    np.testing.assert_allclose(
        result.loadings @ result.loadings.T, peer.components_.T @ peer.components_, rtol=2e-3
    )
    assert result.log_likelihood == pytest.approx(500 * peer.score(x), abs=1e-5)
    assert result.parameter_count == 6 + 12 - 1 + 6


def test_errors_of_a_factor_that_does_not_fit_are_those_of_the_observed_information():
    x = normal(FACTORS, 300)
    result = qmix.fit(
        qmix.Gaussian, qmix.Boxes.exact(x), structure=qmix.Factor(1), fixed={"loc": 0}
    )

    def loss(p):
        return (
            -stats.multivariate_normal(cov=np.outer(p[:6], p[:6]) + np.diag(p[6:])).logpdf(x).sum()
        )

    loadings = result.loadings[:, 0]
    at = np.append(loadings, np.diagonal(result.model.scatter) - loadings**2)
    errors = np.sqrt(np.diagonal(np.linalg.inv(hessian(loss, at))))
    np.testing.assert_allclose(result.stderr.loadings[:, 0], errors[:6], rtol=5e-3)


def test_toeplitz_matches_a_direct_optimisation_with_its_errors():
    x = normal(linalg.toeplitz([2, 1.2, 0.3, -0.2]), 200)

    def loss(lags):
        return -stats.multivariate_normal(cov=linalg.toeplitz(lags)).logpdf(x).sum()

    best = optimize.minimize(loss, [2, 1, 0, 0], method="Nelder-Mead", tol=1e-9)
    result = qmix.fit(
        qmix.Gaussian, qmix.Boxes.exact(x), structure=qmix.Toeplitz(), fixed={"loc": 0}
    )
    np.testing.assert_allclose(result.model.scatter, linalg.toeplitz(best.x), atol=1e-5)
    errors = np.sqrt(np.diagonal(np.linalg.inv(hessian(loss, best.x))))
    np.testing.assert_allclose(result.stderr.scatter, linalg.toeplitz(errors), rtol=2e-3)
    assert result.parameter_count == 4


def test_toeplitz_needs_fewer_rows_than_columns_and_bridges_gaps():
    x = normal(linalg.toeplitz(0.5 ** np.arange(4)), 400)
    x[::2, 0] = x[1::2, 1] = np.nan
    result = qmix.fit(qmix.Gaussian, qmix.Boxes.exact(x), structure=qmix.Toeplitz())
    assert result.model.scatter[0, 1] == pytest.approx(0.5, abs=0.12)


def test_a_diagonal_gaussian_is_its_margins():
    data = quantize(simulate(LAWS["gaussian"], 500))
    result = qmix.fit(qmix.Gaussian, data, structure=qmix.Diagonal())
    margins = [qmix.fit(qmix.Gaussian, data.select([j])) for j in range(2)]
    expected = np.diag([margin.model.scatter.item() for margin in margins])
    np.testing.assert_allclose(result.model.scatter, expected, atol=1e-3)
    errors = np.diag([margin.stderr.scatter.item() for margin in margins])
    np.testing.assert_allclose(result.stderr.scatter, errors, rtol=0.01, atol=1e-12)
    assert result.parameter_count == 4


@pytest.mark.parametrize("name", LAWS)
def test_every_family_takes_a_structure(name):
    data = quantize(simulate(LAWS[name], 4000))
    free, tied = (qmix.fit(type(LAWS[name]), data, structure=s) for s in (None, qmix.Toeplitz()))
    assert tied.model.scatter[0, 0] == pytest.approx(tied.model.scatter[1, 1], rel=1e-12)
    assert tied.parameter_count == free.parameter_count - 1
    assert tied.log_likelihood < free.log_likelihood - 5  # the true variances differ


def test_one_factor_on_lsat6_is_the_normal_ogive_model():
    data = real_case("lsat6", ordinal=True, weights="weight")[0]
    nodes, weights = special.roots_hermitenorm(61)

    def loss(p):
        right = special.ndtr(p[:5] + p[5:] * nodes[:, None])
        cells = np.where(data.lower[:, None] > 0, right, 1 - right).prod(2) @ weights
        return -data.weights @ np.log(cells / weights.sum())

    best = optimize.minimize(loss, np.repeat([1, 0.4], 5))
    result = qmix.fit(qmix.Gaussian, data, structure=qmix.Factor(1))
    unique = np.sqrt(1 - result.loadings[:, 0] ** 2)
    np.testing.assert_allclose(result.loadings[:, 0] / unique, best.x[5:], atol=2e-3)
    np.testing.assert_allclose(-np.concatenate(result.thresholds) / unique, best.x[:5], atol=2e-3)
    assert result.log_likelihood == pytest.approx(-best.fun, abs=0.02)
    errors = np.sqrt(np.diagonal(np.linalg.inv(hessian(loss, best.x))))[5:] * unique**3
    np.testing.assert_allclose(result.stderr.loadings[:, 0], errors, rtol=0.03)
    assert result.parameter_count == 10


def test_a_heywood_case_is_a_boundary_with_the_regression_for_its_maximum():
    x = normal([[1, 0.8, 0.7], [0.8, 1, 0.4], [0.7, 0.4, 1]], 500)
    result = troubled_fit(qmix.Gaussian, qmix.Boxes.exact(x), structure=qmix.Factor(1))
    assert result.status == "boundary" and "column 0" in result.notes[0]
    expected = np.cov(x.T, bias=True)
    expected[1, 2] = expected[2, 1] = expected[0, 1] * expected[0, 2] / expected[0, 0]
    np.testing.assert_allclose(result.model.scatter, expected, atol=1e-4)


def test_an_ordinal_heywood_case_is_a_boundary_whose_other_loadings_are_polychorics():
    x = normal([[1, 0.8, 0.7], [0.8, 1, 0.4], [0.7, 0.4, 1]], 500)
    codes = np.digitize(x, [-0.5, 0.5])
    result = troubled_fit(qmix.Gaussian, qmix.Ordinal(codes), structure=qmix.Factor(1))
    assert result.status == "boundary" and "Heywood" in result.notes[0]
    assert np.isnan(result.stderr.loadings[0, 0])
    for j in (1, 2):
        pair = qmix.fit(qmix.Gaussian, qmix.Ordinal(codes[:, [0, j]]))
        assert result.loadings[j, 0] == pytest.approx(pair.model.correlation[0, 1], abs=0.04)
        assert result.stderr.loadings[j, 0] == pytest.approx(pair.stderr.correlation[0, 1], rel=0.3)


def test_exact_complex_rows_give_the_hermitian_sample_covariance(tmp_path):
    z = circular(linalg.toeplitz([2, 0.8 + 0.6j]), 300) + np.array([1j, 2])
    result = qmix.fit(qmix.Gaussian, qmix.Boxes.exact(z))
    np.testing.assert_allclose(result.hermitian_scatter, np.cov(z.T, bias=True), atol=1e-6)
    np.testing.assert_allclose(result.complex_loc, z.mean(0), atol=1e-6)
    variances = np.diagonal(result.hermitian_scatter).real
    np.testing.assert_allclose(
        result.stderr.hermitian_scatter, np.sqrt(np.outer(variances, variances) / 300), rtol=1e-3
    )
    assert result.parameter_count == 8 and "Im 1" in str(result)
    result.save(tmp_path / "fit.json")
    loaded = qmix.load(tmp_path / "fit.json")
    np.testing.assert_array_equal(loaded.hermitian_scatter, result.hermitian_scatter)


@pytest.mark.parametrize("structure", [qmix.Toeplitz(), qmix.Factor(1)])
def test_one_bit_complex_samples_give_the_direction(structure, tmp_path):
    steering = np.exp(0.7j * np.arange(3))
    truth = (np.outer(steering, steering.conj()) + np.eye(3)) / 2
    sign = qmix.Quantizer.sign()
    data = sign.boxes(sign(circular(truth, 4000)))
    result = qmix.fit(qmix.Gaussian, data, structure=structure, fixed={"loc": 0})
    assert (
        abs(result.hermitian_scatter - 2 * truth) <= 3 * result.stderr.hermitian_scatter + 1e-9
    ).all()
    assert result.parameter_count == (4 if structure == qmix.Toeplitz() else 5)
    result.save(tmp_path / "fit.json")
    loaded = qmix.load(tmp_path / "fit.json")
    assert loaded.structure == structure and str(loaded) == str(result)
    np.testing.assert_array_equal(loaded.loadings, result.loadings)


@pytest.mark.parametrize(
    "structure", [qmix.Toeplitz(), pytest.param(qmix.Factor(2), marks=pytest.mark.slow)]
)
def test_solve_reaches_the_structured_maximum_that_fit_does(x64, structure):
    data = qmix.Boxes.exact(normal(FACTORS, 300))
    solution = qmix.solve(
        qmix.Gaussian(loc=np.zeros(6), scatter=np.eye(6)), data, structure=structure
    )
    expected = qmix.fit(qmix.Gaussian, data, structure=structure).model.scatter
    assert solution.converged
    np.testing.assert_allclose(solution.model.scatter, expected, atol=1e-5)


@given(
    st.sampled_from([None, qmix.Diagonal(), qmix.Toeplitz(), qmix.Factor(1), qmix.Factor(2)]),
    st.integers(0, 1000),
)
def test_the_count_of_a_complex_form_is_its_rank_and_its_own_matrices_stay(structure, seed):
    form, held = form_of(structure, 12, True), np.zeros(12, bool)
    found = Structured.near(form, np.cov(normal(np.eye(12) + 1, 60, seed).T), held)
    assert np.linalg.matrix_rank(found.tangents()[0].reshape(-1, 144), 1e-9) == form.count
    np.testing.assert_allclose(
        Structured.near(form, found.scatter, held).scatter, found.scatter, atol=0.02
    )


def test_structures_that_cannot_be_fitted_are_refused():
    data = qmix.Boxes.exact(normal(np.eye(3), 20))
    for options, message in [
        ({"structure": qmix.Factor(2)}, "fewer factors"),
        ({"structure": qmix.Toeplitz}, "structure must be"),
        (
            {
                "structure": qmix.Toeplitz(),
                "fixed": {"scatter": np.where(np.eye(3), [1, 2, 3], np.nan)},
            },
            "equal variances",
        ),
        (
            {"structure": qmix.Toeplitz(), "fixed": {"scatter": np.where(np.eye(3), np.nan, 0)}},
            "off it",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            qmix.fit(qmix.Gaussian, data, **options)
