"""`factorize` and its laws, against SciPy, the SVD and known matrices."""

import functools
import io
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

import qmix
from benchmarks.low_rank_cases import (
    HAND_PICKED,
    NOISES,
    noisy_matrix,
    relative_error,
    spoiled,
    truncated_svd,
)
from qmix.models.robust import NoiseMixture, mixture
from qmix.models.robust.energies import energies, histogram, nodes_between
from qmix.models.robust.rescue import rescued
from qmix.models.robust.step import State
from qmix.models.sweep import Factors

MATRIX, TRUTH = noisy_matrix("gauss", 0)
NOISE = MATRIX - TRUTH


@functools.cache
def with_outliers():
    is_wild = np.random.default_rng(0).random(MATRIX.shape) < 0.08
    matrix = MATRIX + 15 * is_wild
    return matrix, is_wild, qmix.factorize(matrix, 4)


def rms(values):
    return np.sqrt(np.mean(values**2))


def assert_never_falls(result):
    changes = np.diff(result.trace)[np.diff(result.component_trace) == 0]
    assert changes.min(initial=0) >= -1e-9 * np.abs(result.trace).max()


@given(st.floats(0.1, 20), st.floats(0.01, 100))
def test_the_law_is_scipys_in_each_parameterisation(p, sigma):
    tau = sigma * p ** (1 / p)
    x, expected = tau * np.array([-1.3, 0, 0.4]), stats.gennorm(p, scale=tau)
    for scale in ({"sigma": sigma}, {"tau": tau}, {"eta": tau**-p}):
        law = qmix.ExponentialPower(p, **scale)
        np.testing.assert_allclose([law.sigma, law.tau, law.eta], [sigma, tau, tau**-p])
        np.testing.assert_allclose(law.log_prob(x), expected.logpdf(x), atol=1e-12)
        np.testing.assert_allclose(law.tail(x), 2 * expected.sf(abs(x)))
        np.testing.assert_allclose(law.variance, expected.var())


@pytest.mark.parametrize("p", [0.05, 0.2, 0.5, 1, 2, 4, 50])
def test_the_sampler_is_exact(p):
    law = qmix.ExponentialPower(p, sigma=0.7)
    drawn = np.asarray(law.sample(jax.random.key(0), 100_000), float)
    assert stats.kstest(drawn, stats.gennorm(p, scale=law.tau).cdf).statistic < 0.007


def test_the_law_can_be_traced_and_checks_its_fields():
    slope = jax.jit(jax.grad(lambda sigma: qmix.ExponentialPower(2.0, sigma).log_prob(3.0)))(2.0)
    assert float(slope) == pytest.approx(9 / 8 - 1 / 2)
    for fields in ({"p": 0, "tau": 1}, {"p": 1, "eta": -1}, {"p": 1}, {"p": 1, "tau": 1, "eta": 1}):
        with pytest.raises(ValueError, match=r"positive|exactly one"):
            qmix.ExponentialPower(**fields)


def test_one_step_of_the_noise(x64):
    energy, shapes = jnp.array([-3, -0.5, -0.1, 0.05, 0.2, 1]) ** 2, jnp.array([2.0, 1.0])
    start = mixture.Mixture(np.log([0.5, 0.5]), np.log([10.0, 1.0]))

    def at(nodes, masses=None):
        return mixture.Sample(shapes, nodes ** (shapes[:, None] / 2), masses)

    def log_likelihood(energy):
        return mixture.log_densities(start, at(energy)).sum()

    @jax.jit
    def exact_and_binned(nodes):
        binned = histogram(energy, True, nodes)
        heights = mixture.log_densities(start, at(nodes))
        return (
            jax.value_and_grad(log_likelihood)(energy),
            (heights @ binned.masses, binned.slopes(nodes, heights)),
            mixture.update(start, at(energy, jnp.ones(6)), 0.01),
        )

    exact, binned, stepped = jax.device_get(exact_and_binned(nodes_between(1e-4, 10)))
    weights = [0.333333, 7.861703, 17.810977, 20, 16.174869, 1.008363]
    np.testing.assert_allclose(exact[0], -8.349022, atol=1e-6)
    np.testing.assert_allclose(exact[0] - 6 * mixture.penalty_per_entry(start, 0.01), -11.49839)
    np.testing.assert_allclose(-2 * exact[1], weights, atol=1e-6)
    np.testing.assert_allclose(
        np.exp(stepped), [[0.43707, 0.56293], [10.860551, 0.76068]], atol=1e-6
    )
    np.testing.assert_allclose(binned[0], exact[0], atol=1e-3)
    np.testing.assert_allclose(binned[1], exact[1], rtol=0.05)


def test_energies_are_expected_squares():
    rng = np.random.default_rng(0)
    means, roots = rng.normal(size=(2, 3)), rng.normal(size=(2, 3, 3))
    u, v = (mean + rng.normal(size=(400_000, 3)) @ root for mean, root in zip(means, roots))
    sides = (Factors(mean[None], (root.T @ root)[None]) for mean, root in zip(means, roots))
    np.testing.assert_allclose(energies(2.0, *sides), np.mean((2 - (u * v).sum(1)) ** 2), rtol=0.02)


def meets_marks(noise, plain_mark, mark, **options):
    errors = []
    for seed in range(30):
        matrix, truth = noisy_matrix(noise, seed)
        result = qmix.factorize(matrix, 4, **options)
        assert_never_falls(result)
        errors.append(relative_error(result.low_rank, truth))
    mark = plain_mark if options else mark
    return (
        np.less(errors, 1e-8).sum() >= mark
        if noise == "sparse"
        else np.median(errors) <= mark / 1000
    )


MARKS = list(zip(NOISES, [5.5, 6.5, 70, 15, 50, 9.5], [5.5, 5.5, 52, 20, 32, 9]))


@pytest.mark.parametrize(("noise", "plain_mark", "mark"), MARKS)
def test_defaults_recover_the_matrix_and_never_descend(noise, plain_mark, mark):
    assert meets_marks(noise, plain_mark, mark)


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "plain_mark", "mark"), MARKS)
def test_so_do_uncorrected_fits_with_hand_picked_settings(noise, plain_mark, mark):
    shapes, penalty = HAND_PICKED[noise]
    assert meets_marks(noise, plain_mark, mark, shapes=shapes, penalty=penalty, corrected=False)


def test_a_row_locked_on_to_its_outliers_is_freed():
    truth, noise = np.outer(np.ones(3), TRUTH[0]), qmix.ExponentialPower([2, 2], [0.01, 10])
    values = truth + 7 * (np.arange(20) < 4)
    start = Factors(np.array([[1.0], [1.0], [values[2, 0] / truth[2, 0]]]))
    state = State(start, Factors(TRUTH[:1].T), None, None)
    freed = rescued(state, values, NoiseMixture(np.array([0.8, 0.2]), noise))
    np.testing.assert_allclose(freed.left.mean, 1)


def test_normal_noise_keeps_one_normal_component():
    noise = qmix.factorize(MATRIX, 4).noise
    assert noise.components.p.tolist() == [2]
    assert noise.components.sigma[0] == pytest.approx(0.2, rel=0.1)


def test_least_squares_is_the_truncated_svd():
    full = TRUTH + np.nan_to_num(NOISE)
    result = qmix.factorize(full, 4, shapes=2, corrected=False, ridge=1e-9, tolerance=1e-12)
    np.testing.assert_allclose(result.low_rank, truncated_svd(full, 4), atol=1e-6)
    np.testing.assert_allclose(result.singular_values, np.linalg.svdvals(full)[:4])
    normal = stats.norm(0, rms(full - result.low_rank))
    assert result.log_likelihood == pytest.approx(
        normal.logpdf(full - result.low_rank).sum(), abs=0.1
    )


def test_the_outlier_map_finds_the_outliers():
    matrix, is_wild, result = with_outliers()
    is_seen = np.isfinite(matrix)
    assert result.outliers[is_seen & is_wild].min() > 0.99
    assert np.mean(result.outliers[is_seen & ~is_wild] > 0.5) < 0.005
    np.testing.assert_allclose(result.responsibilities.sum(-1), np.where(is_seen, 1, np.nan))
    drawn = np.abs(result.noise.sample(0, 20_000))
    beyond = result.noise.weights @ result.noise.components.tail(1.0)
    assert np.mean(drawn > 1) == pytest.approx(beyond, abs=0.01)


def test_saving_printing_and_plotting(tmp_path):
    matrix, _, result = with_outliers()
    result.save(tmp_path / "fit.json")
    loaded = qmix.load(tmp_path / "fit.json")
    assert repr(loaded) == repr(result) and "(outliers)" in repr(result)
    assert loaded.bic_by_penalty == result.bic_by_penalty
    np.testing.assert_array_equal(loaded.responsibilities, result.responsibilities)
    figure = qmix.plot.factorization(loaded, matrix)
    figure.savefig(io.BytesIO())
    np.testing.assert_array_equal(figure.axes[1].images[0].get_array(), result.low_rank)


def test_the_units_and_the_container_do_not_matter():
    matrix, _, result = with_outliers()
    scaled = qmix.factorize(pd.DataFrame(matrix * 2.0**-400).astype("Float64"), 4)
    np.testing.assert_allclose(scaled.low_rank * 2.0**400, result.low_rank)


@pytest.mark.parametrize(
    "truth",
    [
        truncated_svd(TRUTH, 3) + 1e4,
        TRUTH * np.exp(1.5 * np.random.default_rng(0).normal(size=(40, 1))),
        truncated_svd(TRUTH, 2),
        TRUTH * (np.arange(40) < 15)[:, None],
    ],
    ids=["offset", "uneven rows", "rank to spare", "mostly zero"],
)
def test_awkward_signals_are_recovered(truth):
    assert rms(qmix.factorize(truth + NOISE / 20, 4).low_rank - truth) < 0.01


def test_one_wild_entry_does_no_harm():
    matrix = MATRIX.copy()
    matrix[3, 4] = 9999
    assert rms(qmix.factorize(matrix, 4).low_rank - TRUTH) < 0.15


def test_a_constant_matrix_is_fitted_exactly():
    np.testing.assert_allclose(qmix.factorize(np.full((40, 20), 3), 4).low_rank, 3, atol=1e-5)


def test_trouble_is_reported():
    matrix = MATRIX.copy()
    matrix[2], matrix[:, 5] = np.nan, np.nan
    with pytest.warns(qmix.FitWarning, match="In row 2 nothing"):
        result = qmix.factorize(matrix, 4)
    assert result.status == "not_identified" and "In column 5" in result.notes[1]
    np.testing.assert_allclose([*result.low_rank[2], *result.low_rank[:, 5]], 0, atol=1e-12)
    with pytest.warns(qmix.FitWarning, match="224 parameters"):
        qmix.factorize(np.where(np.indices((40, 20)).sum(0) % 4, np.nan, TRUTH), 4)
    with pytest.warns(qmix.FitWarning, match="after 2 steps"):
        assert qmix.factorize(MATRIX, 4, max_steps=2).status == "max_steps"


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (np.zeros((5, 5)), {}, "zero or missing"),
        (np.full((5, 5), np.nan), {}, "zero or missing"),
        ([[1, 2], [np.inf, 3]], {}, "row 1, column 0: the value is infinite"),
        ([[1, 2], [1e99, 3]], {}, "times the median"),
        ([["a", "b"]], {}, "real numbers"),
        (MATRIX + 1j, {}, "real numbers"),
        (MATRIX[0], {}, "shape"),
        (sparse.eye_array(3), {}, "dense"),
        (np.broadcast_to(1.0, (10**5, 10**5)), {}, "limits"),
        (MATRIX, {"rank": 21}, "allows 20"),
        (MATRIX, {"rank": 0}, "at least 1"),
        (MATRIX, {"shapes": (2, 3)}, "at most 2"),
        (MATRIX, {"penalty": -1}, "penalty"),
        (MATRIX, {"ridge": 0}, "ridge"),
    ],
)
def test_bad_input_is_refused(matrix, options, message):
    with pytest.raises(ValueError, match=message):
        qmix.factorize(matrix, **{"rank": 1} | options)


@pytest.mark.slow
def test_a_photograph_comes_back_better_than_by_svd_or_l1():
    image = pytest.importorskip("skimage.data").brick()[:128, :128] / 255
    observed = spoiled(image)
    with warnings.catch_warnings(action="ignore", category=qmix.FitWarning):
        l1 = qmix.factorize(observed, 10, shapes=1, corrected=False).low_rank
    others = [rms(estimate - image) for estimate in (l1, truncated_svd(observed, 10))]
    assert rms(qmix.factorize(observed, 10).low_rank - image) < min(others)
