"""The default recovery, against the truth and against exact posteriors."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO
from scipy import fft, sparse, stats
from scipy.sparse.linalg import aslinearoperator
from sklearn.linear_model import lasso_path

import qmix
from qmix.models.sparse import default, propagation
from qmix.models.sparse.cavities import Exact, Spectral
from qmix.models.sparse.matrix import host_matrix
from qmix.models.sparse.prior import first_prior, update_belief

SIGN = qmix.Quantizer.sign()
BITS = qmix.Quantizer.uniform(4, -3, 3)


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def draw(rows=600, columns=200, nonzeros=8, seed=0):
    rng = np.random.default_rng(seed)
    truth = np.zeros(columns)
    truth[rng.choice(columns, nonzeros, replace=False)] = rng.choice([-1, 1], nonzeros)
    return rng, rng.standard_normal((rows, columns)), truth / np.sqrt(nonzeros)


def cells(x, quantizer=BITS):
    return quantizer.boxes(quantizer(x))


def chain(columns, rho):
    lags = np.abs(np.arange(columns)[:, None] - np.arange(columns))
    return np.linalg.cholesky(rho**lags).T


def test_several_bits_give_the_signal_the_support_and_the_noise():
    rng, matrix, truth = draw()
    result = qmix.recover_sparse(matrix, cells(matrix @ truth + rng.normal(0.4, 0.3, 600)))
    assert result.converged and not result.notes
    np.testing.assert_array_equal(result.support, np.flatnonzero(truth))
    np.testing.assert_allclose(result.signal, truth, atol=0.04)
    assert result.intercept == pytest.approx(0.4, abs=0.04)
    assert result.noise.scatter.item() == pytest.approx(0.09, rel=0.2)


def test_one_bit_leaves_the_norm_open_unless_dither_or_the_noise_gives_it():
    rng, matrix, truth = draw(1000)
    latent = matrix @ (2 * truth) + rng.standard_normal(1000)
    plain = qmix.recover_sparse(matrix, cells(latent, SIGN))
    assert (
        plain.converged and "norm undetermined" in plain.notes[0] and plain.notes[0] in str(plain)
    )
    assert np.linalg.norm(plain.signal) == pytest.approx(1) and cosine(plain.signal, truth) > 0.98
    assert plain.noise.scatter.item() == pytest.approx(0.25, rel=0.3)

    known = qmix.Gaussian(loc=0.0, scatter=1.0)
    dither = qmix.Quantizer.sign(rng.normal(0, 2, (1000, 1)))
    for result in (
        qmix.recover_sparse(matrix, cells(latent, SIGN), family=known),
        qmix.recover_sparse(matrix, cells(latent, dither)),
    ):
        assert not result.notes
        assert np.linalg.norm(result.signal) == pytest.approx(2, rel=0.15)


CHANGES = {
    "correlated": lambda a, rng: a @ chain(200, 0.8),
    "near copies": lambda a, rng: a @ chain(200, 0.98),
    "common factor": lambda a, rng: 0.5 * a + rng.standard_normal((len(a), 1)),
    "scales and means": lambda a, rng: (a + 3) * np.exp(rng.uniform(-2, 2, 200)),
    "uneven rows": lambda a, rng: a * np.exp(rng.standard_normal((len(a), 1)) / 2),
    "mostly zeros": lambda a, rng: a * (rng.random(a.shape) < 0.03),
    "wide": lambda a, rng: a[:80],
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_matches_a_lasso_whose_penalty_is_chosen_with_the_truth(change):
    gaps = []
    for seed in range(3):
        rng, matrix, truth = draw(400, seed=seed)
        matrix = CHANGES[change](matrix, rng)
        image = matrix @ truth
        seen = (image - image.mean()) / image.std() + rng.normal(0, 0.3, len(image))
        result = qmix.recover_sparse(matrix, qmix.Boxes.rounded(seen.round(1), 0.1))
        path = lasso_path(matrix - matrix.mean(0), seen, eps=3e-3, tol=1e-2, max_iter=9999)[1]
        best = max(cosine(signal, truth) for signal in path.T if signal.any())
        gaps.append(cosine(result.signal, truth) - best)
    assert np.mean(gaps) > -0.003


def test_exact_copies_of_a_column_share_its_effect():
    rng, matrix, _ = draw(200, 40)
    matrix[:, 1] = matrix[:, 0]
    result = qmix.recover_sparse(matrix, cells(matrix[:, 0] + rng.normal(0, 0.3, 200)))
    np.testing.assert_allclose(result.signal[:2], 0.5, atol=0.1)


def test_near_copies_that_are_too_many_to_resolve_are_noted(monkeypatch):
    monkeypatch.setattr(default, "_MAX_EXACT_WORK", 0)
    rng, matrix, truth = draw()
    matrix = matrix @ chain(200, 0.95)
    result = qmix.recover_sparse(matrix, cells(matrix @ truth + rng.normal(0, 0.3, 600)))
    assert "nearly copy" in result.notes[0]


def test_noiseless_exact_measurements_are_solved():
    _, matrix, truth = draw(80)
    result = qmix.recover_sparse(matrix, qmix.Boxes.exact(matrix @ truth))
    np.testing.assert_allclose(result.signal, truth, atol=1e-4)


def test_noise_alone_gives_no_support_and_a_dense_signal_is_not_thinned():
    rng, matrix, truth = draw(nonzeros=200)
    noise = rng.normal(0, 0.5, 600)
    assert len(qmix.recover_sparse(matrix, cells(noise)).support) == 0
    dense = qmix.recover_sparse(matrix, qmix.Boxes.exact(matrix @ truth + noise))
    ridge = np.linalg.solve(matrix.T @ matrix + 50 * np.eye(200), (matrix @ truth + noise) @ matrix)
    assert cosine(dense.signal, ridge) > 0.995


def test_outliers_switch_the_noise_to_a_t_law():
    rng, matrix, truth = draw()
    boxes = qmix.Boxes.exact(matrix @ truth + 0.2 * rng.standard_cauchy(600))
    result = qmix.recover_sparse(matrix, boxes)
    assert isinstance(result.noise, qmix.StudentT) and "heavy tails" in result.notes[0]
    assert float(result.noise.df) == pytest.approx(1, abs=0.3)
    np.testing.assert_allclose(result.signal, truth, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [qmix.SkewT, qmix.Hyperbolic, qmix.NormalInverseGaussian, qmix.GeneralizedHyperbolic]
)
def test_a_skewed_family_learns_the_noise(family):
    rng, matrix, truth = draw(1000)
    law = stats.norminvgauss(1.5, 1.0, scale=0.3)
    seen = matrix @ truth + law.rvs(1000, random_state=rng)
    result = qmix.recover_sparse(matrix, qmix.Boxes.exact(seen), family=family)
    grid = law.ppf(np.linspace(0.05, 0.95, 7))
    np.testing.assert_allclose(result.noise.log_prob(grid), law.logpdf(grid), atol=0.25)
    np.testing.assert_allclose(result.signal, truth, atol=0.04)


@pytest.mark.parametrize("penalty", [None, 40.0])
def test_every_form_of_a_matrix_gives_the_same_signal(penalty):
    rng, matrix, truth = draw(300, 100)
    matrix = (matrix + 1) * (rng.random(matrix.shape) < 0.3)
    boxes = cells(matrix @ truth + rng.normal(0, 0.3, 300))
    dense = qmix.recover_sparse(matrix, boxes, penalty=penalty)
    for form in (
        sparse.csc_matrix(matrix),
        BCOO.fromdense(matrix),
        aslinearoperator(matrix),
        (lambda x: matrix @ x, lambda y: y @ matrix),
        jax.numpy.asarray(matrix),
        matrix.tolist(),
    ):
        found = qmix.recover_sparse(form, boxes, penalty=penalty)
        np.testing.assert_allclose(found.signal, dense.signal, atol=1e-4)


def test_a_fast_transform_is_never_written_out():
    rng, _, truth = draw(1, 4096, 40)
    kept, calls = rng.choice(4096, 1000, replace=False), itertools.count()

    def forward(x):
        next(calls)
        return 64 * fft.dct(x, norm="ortho")[kept]

    def adjoint(y):
        next(calls)
        return 64 * fft.idct(np.bincount(kept, y, 4096), norm="ortho")

    boxes = cells(forward(truth) + rng.normal(0, 0.2, 1000))
    result = qmix.recover_sparse((forward, adjoint), boxes)
    np.testing.assert_array_equal(result.support, np.flatnonzero(truth))
    assert cosine(result.signal, truth) > 0.998 and next(calls) < 400


@settings(max_examples=8)
@given(st.integers(-30, 30), st.integers(-30, 30), st.floats(-1e6, 1e6))
def test_units_do_not_matter(of_matrix, of_values, origin):
    rng, matrix, truth = draw(200, 50)
    seen = matrix @ truth + rng.normal(0, 0.3, 200)
    plain = qmix.recover_sparse(matrix, qmix.Boxes.exact(seen))
    a, b = 10.0**of_matrix, 10.0**of_values
    moved = qmix.recover_sparse(a * (matrix + origin), qmix.Boxes.exact(b * (seen + origin)))
    np.testing.assert_allclose(moved.signal * a / b, plain.signal, atol=1e-4)


def test_weights_count_rows_and_missing_rows_are_skipped():
    rng, matrix, truth = draw(300, 100)
    seen, counts = matrix @ truth + rng.normal(0, 0.5, 300), rng.integers(0, 3, 300)
    rows = np.repeat(np.arange(300), counts)
    repeated = qmix.recover_sparse(matrix[rows], qmix.Boxes.exact(seen[rows]))
    gaps = qmix.Boxes.exact(np.where(counts > 0, seen, np.nan), np.maximum(counts, 1))
    np.testing.assert_allclose(qmix.recover_sparse(matrix, gaps).signal, repeated.signal, atol=5e-3)


@pytest.mark.parametrize("shape", [(30, 12), (12, 30)])
def test_exact_cavities_are_those_of_a_dense_inverse(shape):
    rng, (rows, columns) = np.random.default_rng(0), shape
    matrix = host_matrix(rng.standard_normal(shape), np.full(rows, 1 / rows), False, np.float64)
    sites, weights, a = rng.uniform(1, 9, columns), rng.uniform(1, 2, rows), matrix.written_out()
    found = Exact(matrix, np.ones(rows), False)(sites, weights, weights)
    covariance = np.linalg.inv(np.diag(sites) + a.T * weights @ a)
    np.testing.assert_allclose(found.precision, 1 / np.diag(covariance) - sites)
    np.testing.assert_allclose(1 / found.row_variance, 1 / np.diag(a @ covariance @ a.T) - weights)
    np.testing.assert_allclose(found.precondition(sites), covariance @ sites)


def test_the_spectrum_gives_the_cavities_of_correlated_columns():
    _, values, _ = draw()
    ones, sites = np.ones(600), np.full(200, 1000.0)
    matrix = host_matrix(values @ chain(200, 0.8), ones / 600, False, np.float64)
    exact = Exact(matrix, ones, False)(sites, ones, ones)
    found = Spectral(matrix, ones)(sites, ones, 1 / (1 + exact.row_variance))
    assert exact.precision.mean() < 0.6 * 600
    assert found.precision.mean() == pytest.approx(exact.precision.mean(), rel=0.1)
    assert found.row_variance.mean() == pytest.approx(exact.row_variance.mean(), rel=0.1)


def test_the_prior_is_learned_from_noisy_entries():
    rng = np.random.default_rng(0)
    truth = rng.normal(0, 2, 20_000) * (rng.random(20_000) < 0.05)
    seen, noise = truth + rng.normal(0, 0.5, 20_000), np.full(20_000, 0.25)
    belief = update_belief(first_prior(0.3, 1.0), seen, noise, 0 * noise, reach=20)
    slab, spike = 0.05 * stats.norm.pdf(seen, 0, 4.25**0.5), 0.95 * stats.norm.pdf(seen, 0, 0.5)
    np.testing.assert_allclose(belief.inclusion, slab / (slab + spike), atol=0.04)
    np.testing.assert_allclose(
        belief.mean, slab / (slab + spike) * seen * 4 / 4.25, rtol=0.03, atol=0.05
    )


def test_it_is_repeatable_and_comes_back_from_a_file(tmp_path, capsys):
    rng, matrix, truth = draw()
    boxes = cells(matrix @ truth + rng.normal(0, 0.5, 600), SIGN)
    for penalty in None, 20.0:
        result = qmix.recover_sparse(matrix, boxes, penalty=penalty, progress=True)
        assert "fitting" in capsys.readouterr().err
        result.save(tmp_path / "signal.json")
        again = qmix.recover_sparse(matrix, boxes, penalty=penalty)
        for other in qmix.load(tmp_path / "signal.json"), again:
            assert str(other) == str(result) and other.steps == len(result.trace)
            np.testing.assert_array_equal(other.signal, result.signal)
            np.testing.assert_array_equal(other.inclusion, result.inclusion)


def test_running_out_of_passes_is_reported(monkeypatch):
    monkeypatch.setattr(propagation, "MAX_PASSES", 2)
    rng, matrix, truth = draw()
    with pytest.warns(qmix.FitWarning, match="max_steps"):
        result = qmix.recover_sparse(matrix, cells(matrix @ truth + rng.normal(0, 0.3, 600)))
    assert not result.converged and np.isfinite(result.signal).all()


@pytest.mark.parametrize("penalty", [None, 20.0])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, aslinearoperator])
def test_zero_and_constant_columns_are_named_and_left_at_zero(form, penalty):
    rng, matrix, truth = draw()
    matrix[:, 3], matrix[:, 7] = 0, 0.1
    boxes = cells(matrix @ truth + rng.normal(0, 0.3, 600))
    result = qmix.recover_sparse(form(matrix), boxes, penalty=penalty)
    assert result.notes[-1].endswith(": 3, 7.") and not result.signal[[3, 7]].any()
    assert cosine(result.signal, truth) > 0.98


@pytest.mark.parametrize(("rows", "columns"), [(2, 1), (2, 5), (3, 300), (50, 1)])
def test_the_smallest_problems_have_a_finite_answer(rows, columns):
    matrix = np.random.default_rng(0).standard_normal((rows, columns))
    boxes = cells(matrix[:, 0] - matrix[:, 0].mean(), SIGN)
    result = qmix.recover_sparse(matrix, boxes)
    assert np.isfinite(result.signal).all() and np.isfinite(result.noise.scatter).all()


def _with_nan(matrix):
    return np.where((np.arange(6) == 2)[:, None] & (np.arange(3) == 1), np.nan, matrix)


A = np.random.default_rng(0).standard_normal((6, 3))
SIGNS = SIGN.boxes([0, 1, 1, 0, 1, 0])
REFUSED = [
    (A, SIGN.boxes(np.ones(6)), {}, "all of one sign"),
    (A, SIGN.boxes(np.zeros(6)), {"penalty": 1.0}, "all of one sign"),
    (A, qmix.Boxes.exact(np.ones(6)), {}, "share one value"),
    (A, qmix.Boxes.exact(np.full(6, np.nan)), {}, "Every measurement is missing"),
    (A, np.ones(6), {}, "must be qmix.Boxes"),
    (A, qmix.Boxes.exact(A), {}, "one column"),
    (A, qmix.Ordinal([0, 1, 1, 0, 1, 0]), {}, "known thresholds"),
    (A.T, SIGNS, {}, r"shape \(6, columns\)"),
    (A[:, :0], SIGNS, {}, "at least one column"),
    (0 * A, SIGNS, {}, "Every column"),
    (1j * A, SIGNS, {}, "not complex"),
    (_with_nan(A), SIGNS, {}, "row 2, column 1"),
    (sparse.csr_array(_with_nan(A)), SIGNS, {}, "row 2, column 1"),
    (sparse.csr_array((6, 2**25)), SIGNS, {}, "the limit is"),
    (lambda x: A @ x, SIGNS, {}, "pair of functions"),
    ((lambda x: A @ x, lambda y: 2 * y @ A), SIGNS, {}, "not the transpose"),
    ((lambda x: x, lambda y: y @ A), SIGNS, {}, "gave shape"),
    (A, SIGNS, {"penalty": -1.0}, "positive"),
    (A, SIGNS, {"penalty": np.nan}, "positive"),
    (A, SIGNS, {"family": "t"}, "must be a family"),
    (A, SIGNS, {"fixed": {"df": 3}}, "df"),
    (A, SIGNS, {"family": qmix.Gaussian(loc=[0, 0], scatter=np.eye(2))}, "one dimension"),
]


@pytest.mark.parametrize(("matrix", "boxes", "options", "message"), REFUSED)
def test_bad_input_is_refused_with_its_cause(matrix, boxes, options, message):
    with pytest.raises(ValueError, match=message):
        qmix.recover_sparse(matrix, boxes, **options)
