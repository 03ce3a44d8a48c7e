"""poLCA's maxima (Linzer and Lewis 2011), and prediction on MovieLens."""

import jax
import numpy as np
import pytest

import qmix
from benchmarks.low_rank_cases import errors, latent_class_case, movielens
from qmix.models.pmf import cells
from qmix.models.pmf.starts import random_start
from qmix.models.pmf.step import Classes, Problem, em_step
from tests.support import case_file


def case(name):
    return latent_class_case(case_file("latent-class", name))


@pytest.mark.parametrize(
    "name", ["carcinoma", "values", "gss82", pytest.param("election", marks=pytest.mark.slow)]
)
def test_defaults_reach_every_maximum(name):
    codes, expected = case(name)
    for fit in expected["fits"]:
        rows = codes[np.isfinite(codes).all(1)] if fit["rows_used"] == "complete" else codes
        result = qmix.fit_pmf(rows, fit["rank"])
        assert result.log_likelihood == pytest.approx(fit["loglik"], abs=1e-3)
        assert result.bic == pytest.approx(fit["bic"], abs=2e-3)
        assert np.diff(result.trace).min(initial=0) > -1e-12 * abs(fit["loglik"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rank"), [("carcinoma", 3), ("values", 2), ("gss82", 3), ("synthetic", 5)]
)
def test_bic_picks_the_rank(name, rank):
    codes, expected = case(name)
    result = qmix.fit_pmf(codes)
    (best,) = (fit for fit in expected["fits"] if fit["rank"] == rank)
    assert result.rank == rank and list(result.bic_by_rank) == list(range(1, rank + 3))
    assert result.log_likelihood == pytest.approx(best["loglik"], abs=1e-3)


@pytest.mark.slow
def test_the_stored_start():
    codes, expected = case("synthetic")
    start = expected["start"]
    result = qmix.fit_pmf(codes, 5, start=(start["weights"], start["A"]), solver="em")
    np.testing.assert_allclose(
        result.trace[[0, 1, -1]],
        [start["loglik"], start["loglik_after_one_em_step"], expected["fits"][0]["loglik"]],
        rtol=1e-10,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rank", "share"),
    [
        ("carcinoma", 4, 1),
        ("values", 3, 0.5),
        ("gss82", 3, 0.5),
        ("gss82", 4, 0.5),
        ("election", 3, 0.5),
    ],
)
def test_squarem_needs_fewer_evaluations(name, rank, share):
    em, squarem = (
        np.median(qmix.fit_pmf(case(name)[0], rank, starts=20, solver=solver).start_steps)
        for solver in ("em", "squarem")
    )
    assert squarem < share * em


def test_every_iterate_is_on_the_simplex(x64):
    codes = case("carcinoma")[0].astype(int) - 1  # its maximum has many zeros
    problem = Problem(cells.pack(codes, np.ones(118), [2] * 7), 0.0, np.ones(4, bool))
    solver, rng = qmix.Squarem(nonnegative=True), np.random.default_rng(0)

    @jax.jit
    def iterates(start, problem):
        def step(carry, _):
            y, state, _ = solver.step(em_step, carry[0], problem, {}, carry[1], frozenset())
            return (y, state), y

        state = solver.init(em_step, start, problem, {}, None, None, frozenset())
        return jax.lax.scan(step, (start, state), length=200)[1]

    for _ in range(10):
        weights, factors = random_start(rng, [2] * 7, 4)
        start = Classes(weights, np.pad(factors, [(0, 50), (0, 0)]))
        weights, factors = jax.device_get(iterates(start, problem))
        assert min(weights.min(), factors.min()) >= 0
        np.testing.assert_allclose(weights.sum(1), 1, atol=1e-8)
        np.testing.assert_allclose(factors[:, 0:14:2] + factors[:, 1:14:2], 1, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rank", "smoothing", "marks"),
    [("ml-1m", 8, 0.1, (0.870, 0.856)), ("ml-100k", 3, 0.5, (0.950, 0.926))],
)
def test_movielens(name, rank, smoothing, marks):
    train, test = movielens(case_file("ratings", f"{name}.csv.gz"))
    result = qmix.fit_pmf(train, rank, smoothing=smoothing, starts=10, levels=[1, 2, 3, 4, 5])
    assert errors(result.predict(train), test)[0] <= marks[0]
    assert errors(result.predict(train, average=True), test)[0] <= marks[1]
