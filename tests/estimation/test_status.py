import numpy as np
import pytest

import qmix
from qmix import Boxes, Gaussian, Ordinal, StudentT
from tests.support import LAWS, ordinal_table, quantize, simulate, troubled_fit

X = simulate(Gaussian(loc=np.zeros(3), scatter=0.5 + 0.5 * np.eye(3)), 500)
B = np.array([[20, 10], [10, 20]])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Boxes.exact(X), {"fixed": {"nu": 3}}, "'nu'.*df"),
        (Boxes.exact(X), {"fixed": {"df": -1}}, "df must be"),
        (Boxes.exact(X), {"fixed": {"loc": [1, 2]}}, "shape"),
        (Boxes.exact(X), {"fixed": {"scatter": np.ones((3, 3)) - 2 * np.eye(3)}}, "positive"),
        (Boxes.exact(X), {"accuracy": 0}, "accuracy"),
        (Boxes.exact(X, np.zeros(500)), {}, "no rows"),
        (Boxes.exact(X.T), {}, "500 columns.*128"),
        (X, {}, "Boxes.exact"),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises(ValueError, match=message):
        qmix.fit(StudentT, data, **options)


@pytest.mark.parametrize("observe", [Boxes.exact, quantize])
@pytest.mark.parametrize(
    ("x", "status", "words"),
    [
        (
            np.c_[X[:, :2], np.full(500, 0.5)],
            "not_identified",
            "constant value fits every row of column 2",
        ),
        (
            np.c_[X[:, :2], np.full(500, np.nan)],
            "not_identified",
            "No value is observed in column 2",
        ),
        (X[:, [0, 1, 1]], "boundary", "column 1, column 2 depend perfectly"),
        (np.array([[-1.5, 0.5, 1.5], [1.5, -0.5, 0.5]]), "not_identified", "too few rows"),
        (np.full((4, 3), np.nan), "not_identified", "No value"),
    ],
)
def test_degenerate_columns_end_with_a_status_and_a_note(observe, x, status, words):
    result = troubled_fit(Gaussian, observe(x))
    assert result.status == status and words in result.notes[0] and result.steps < 60
    assert str(result).startswith(f"Status: {status}")
    assert np.isfinite(result.model.scatter).all() and np.isfinite(result.log_likelihood)


@pytest.mark.parametrize("observe", [Boxes.exact, quantize])
def test_tails_lighter_than_gaussian_put_df_on_the_boundary(observe):
    x = simulate(LAWS["gaussian"], 2000)
    data = observe(x[np.abs(x).max(1) < 2.8])
    result, gaussian = troubled_fit(StudentT, data), qmix.fit(Gaussian, data)
    assert result.status == "boundary" and "df" in result.notes[0] and np.isnan(result.stderr.df)
    assert result.log_likelihood == pytest.approx(gaussian.log_likelihood, abs=0.03)
    np.testing.assert_allclose(result.stderr.loc, gaussian.stderr.loc, rtol=0.01)


def test_signs_about_the_location_cannot_tell_the_tails():
    result = troubled_fit(StudentT, quantize(X, [0]), fixed={"loc": 0})
    assert result.status == "not_identified" and "parameters: df." in result.notes[0]
    assert np.isnan(result.stderr.df) and np.isfinite(result.stderr.correlation).all()


def test_too_few_cells_for_a_skew():
    result = troubled_fit(qmix.SkewT, quantize(X, [0.5]))
    assert result.status == "not_identified" and "8 cells" in result.notes[0]
    assert "skew or df" in result.notes[0]


def test_a_spike_at_tied_rows_is_not_converged():
    x = np.r_[simulate(LAWS["t"], 200), np.zeros((100, 2))]
    assert troubled_fit(qmix.GeneralizedHyperbolic, Boxes.exact(x)).status == "boundary"


def test_an_empty_cell_puts_the_correlation_on_the_boundary():
    result = troubled_fit(Gaussian, ordinal_table([[20, 0], [10, 20]]))
    assert result.status == "boundary" and result.model.correlation[0, 1] > 0.9999
    assert result.log_likelihood == pytest.approx(-52.746, abs=1e-3)
    assert np.isnan(result.stderr.correlation[0, 1])


@pytest.mark.parametrize(
    ("counts", "sign"), [(np.diag([20, 30]), 1), (np.diag([9, 20, 5])[::-1], -1)]
)
def test_perfect_dependence(counts, sign):
    result = troubled_fit(Gaussian, ordinal_table(counts))
    assert result.status == "boundary" and sign * result.model.correlation[0, 1] > 0.9999


def test_nearly_perfect_dependence_is_an_interior_maximum():
    result = qmix.fit(Gaussian, ordinal_table([[500, 1], [1, 500]]))
    assert 1 - result.model.correlation[0, 1] == pytest.approx(1 - np.cos(np.pi / 501), rel=0.05)


def test_empty_corners_and_unused_levels():
    table = np.array([[8, 3, 0], [3, 8, 3], [0, 3, 8]])
    labels = np.array(["low", "mid", "high"])[np.indices((3, 3)).reshape(2, -1).T]
    for data in (
        ordinal_table(np.insert(table, [1, 3], 0, axis=0)),
        Ordinal(labels, table.ravel(), levels=["none", "low", "mid", "high"]),
    ):
        result = qmix.fit(Gaussian, data)
        assert result.model.correlation[0, 1] == pytest.approx(0.84174, abs=2e-4)
        np.testing.assert_allclose(result.thresholds, [[-0.51433, 0.51433]] * 2, atol=3e-4)
        assert result.log_likelihood == pytest.approx(-66.21246, abs=1e-3)


def test_nan_is_no_level():
    result = qmix.fit(Gaussian, Ordinal([1, 1, 2, 2, 2, 2, 3, 3, np.nan, np.nan]))
    np.testing.assert_allclose(result.thresholds[0], [-0.67449, 0.67449], atol=1e-5)


def test_a_constant_ordinal_column_keeps_the_shape():
    result = troubled_fit(Gaussian, ordinal_table(B[:, :, None]))
    assert result.status == "not_identified" and "column 2" in result.notes[0]
    assert result.model.correlation.shape == (3, 3)
    assert result.model.correlation[0, 1] == pytest.approx(0.5, abs=1e-3)


def pairwise(tables):
    cells, codes = np.indices((2, 2)).reshape(2, -1).T, np.full((len(tables), 4, 3), np.nan)
    for rows, pair in zip(codes, tables):
        rows[:, pair] = cells
    return Ordinal(codes.reshape(-1, 3), np.ravel(list(tables.values())), names="abc")


def test_a_pair_never_seen_together():
    result = troubled_fit(Gaussian, pairwise({(0, 2): B, (1, 2): B}))
    assert result.status == "not_identified" and "(a, b)" in result.notes[0]
    np.testing.assert_allclose(result.model.correlation[2, :2], 0.5, atol=1e-3)
    np.testing.assert_array_equal(np.isnan(result.stderr.correlation[0]), [False, True, False])


def test_pairwise_tables_that_no_correlation_matrix_fits():
    strong = np.array([[45, 5], [5, 45]])
    result = troubled_fit(
        Gaussian, pairwise({(0, 2): strong, (1, 2): strong, (0, 1): strong[::-1]})
    )
    assert result.status == "boundary"
    np.testing.assert_allclose(
        result.model.correlation[np.triu_indices(3, 1)], [-0.5, 0.5, 0.5], atol=0.01
    )


def test_separation_and_collinearity():
    outcome = X[:, 0] + X[:, 2] > 0
    for data, covariates in (
        (X[:, 0] > 0, X[:, :2]),
        (outcome | (X[:, 1] > 1), np.c_[X[:, 0], X[:, 1] > 1]),
    ):
        result = troubled_fit(Gaussian, Ordinal(data), covariates=covariates)
        assert result.status == "not_identified" and "separate" in result.notes[0]
        assert np.isnan(result.stderr.coef).any()
    plain = qmix.fit(Gaussian, Ordinal(outcome), covariates=X[:, :2])
    design = np.c_[X[:, :2], X[:, :2].sum(1), np.ones(500)]
    result = troubled_fit(Gaussian, Ordinal(outcome), covariates=design)
    assert "collinear" in result.notes[0] and "column 2, column 3" in result.notes[0]
    np.testing.assert_allclose(result.coef, np.r_[plain.coef, [[0], [0]]], atol=1e-5)
