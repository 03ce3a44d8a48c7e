"""Hasselblad's (1969) Poisson mixture, against the counts of R's SQUAREM package."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from scipy import special

import qmix

pytestmark = pytest.mark.usefixtures("x64")

COUNTS = np.array([162, 267, 271, 185, 111, 61, 27, 8, 3, 1.0])
DEATHS = np.arange(10.0)
ANSWER = [0.3598854, 1.2560951, 2.6634044]
STARTS = {(0.3, 1.0, 2.5): 2586, (0.5, 1.0, 3.0): 2643, (0.3, 1.0, 5.0): 2696}


def em(x, _):
    shares, means = jnp.array([[x[0]], [1 - x[0]]]), x[1:, None]
    log_joint = jnp.log(shares) - means + DEATHS * jnp.log(means) - special.gammaln(DEATHS + 1)
    weights = jax.nn.softmax(log_joint, axis=0) * COUNTS
    stepped = jnp.append(weights[0].sum() / COUNTS.sum(), weights @ DEATHS / weights.sum(1))
    return stepped, jax.nn.logsumexp(log_joint, axis=0) @ COUNTS


def em_alone(x, args):
    return em(x, args)[0]


def run(solver, start, function=em):
    return optx.fixed_point(
        function, solver, jnp.array(start), has_aux=function is em, max_steps=3000, throw=False
    )


@pytest.mark.parametrize(("slack", "function"), [(1.0, em), (0.0, em), (0.0, em_alone)])
@pytest.mark.parametrize("start", STARTS)
def test_squarem_finds_the_maximum_in_few_evaluations(start, slack, function):
    solution = run(
        qmix.Squarem(rtol=0.0, atol=1e-8, norm=optx.two_norm, slack=slack), start, function
    )
    np.testing.assert_allclose(solution.value, ANSWER, atol=1e-5)
    assert em(solution.value, None)[1] == pytest.approx(-1989.9458599, abs=1e-6)
    assert solution.stats["num_steps"] <= 100


@pytest.mark.parametrize("start", STARTS)
def test_plain_iteration_takes_the_known_count(start):
    solution = run(qmix.PlainIteration(rtol=0.0, atol=1e-8, norm=optx.two_norm), start)
    assert abs(solution.stats["num_steps"] - STARTS[start]) <= 2


def test_first_step_lengths():
    solver, y = qmix.Squarem(slack=1.0), jnp.array([0.3, 1.0, 2.5])
    state, lengths = solver.init(em, y, None, {}, None, None, frozenset()), []
    step = jax.jit(lambda y, state: solver.step(em, y, None, {}, state, frozenset())[:2])
    while len(lengths) < 7:
        sets_length = state.phase == 1
        y, state = step(y, state)
        lengths += [float(state.step_length)] if sets_length else []
    np.testing.assert_allclose(lengths, [1, 3.568212, 4, 16, 64, 3.612044, 28.26262], rtol=1e-4)


def test_a_failed_lane_stays_in_its_lane():
    starts = jnp.array([[0.3, 1.0, 2.5], [jnp.nan, 1.0, 2.5]])
    solution = jax.vmap(lambda start: run(qmix.Squarem(), start))(starts)
    np.testing.assert_array_equal(solution.result == optx.RESULTS.successful, [True, False])
    np.testing.assert_allclose(solution.value[0], ANSWER, atol=1e-5)


@pytest.mark.parametrize("nonnegative", [False, True])
def test_extrapolation_can_be_kept_on_the_simplex(nonnegative):
    def sharpen(shares, _):
        return shares**1.05 / (shares**1.05).sum(), shares.max()

    solver, start = qmix.Squarem(nonnegative=nonnegative), jnp.array([0.4, 0.35, 0.25])

    def step(carry, _):
        y, state, _ = solver.step(sharpen, carry[0], None, {}, carry[1], frozenset())
        return (y, state), y

    state = solver.init(sharpen, start, None, {}, None, None, frozenset())
    _, visited = jax.lax.scan(step, (start, state), length=40)
    np.testing.assert_allclose(visited.sum(1), 1, atol=1e-8)
    assert (visited.min() >= 0) == nonnegative
