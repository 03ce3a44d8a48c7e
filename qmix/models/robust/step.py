"""The EM map: update the noise, then reweighted least squares for each side's factors."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Scalar

from qmix.models.robust import mixture as noise
from qmix.models.robust.energies import energies, histogram
from qmix.models.sweep import Factors, dense_equations, solve, with_prior
from qmix.special.arrays import Numbers
from qmix.special.sums import full_precision


class Problem(NamedTuple):
    values: Float[Numbers, "rows columns"]
    """Zero where missing."""
    is_seen: Bool[Numbers, "rows columns"]
    shapes: Float[Numbers, " components"]
    ridge: Float[Numbers, ""]
    floor: Float[Numbers, ""]
    """Added to each energy, since the likelihood of exact fits has no bound."""
    nodes: Float[Numbers, " nodes"]
    penalty: Float[Numbers, ""]
    rounds: Int[Numbers, ""]
    """Updates of the noise in each step."""


class State(NamedTuple):
    """The factors have covariances if, and only if, the fit is variance-corrected."""

    left: Factors
    right: Factors
    mixture: noise.Mixture
    entropy: Float[Numbers, ""]
    """The covariances' term in the objective, for each observed entry."""


def sweep(
    values: Array, weights: Array, right: Factors, ridge: Numbers
) -> tuple[Factors, Factors, Scalar]:
    """Both sides in turn, and the summed log determinants of their covariances."""

    def half(weights: Array, values: Array, other: Factors) -> tuple[Factors, Scalar]:
        factors, log_det = solve(with_prior(dense_equations(weights, values, other), ridge))
        return Factors(factors.mean) if other.covariance is None else factors, log_det.sum()

    # Without the barriers XLA computes the weights anew, column by column, which is far slower.
    weights = lax.optimization_barrier(weights)
    left, left_log_det = half(weights, values, right)
    weights, values = lax.optimization_barrier((weights.T, values.T))
    right, right_log_det = half(weights, values, left)
    return left, right, left_log_det + right_log_det


def _gram(side: Factors) -> Float[Array, "rank rank"]:
    return side.mean.T @ side.mean + (0 if side.covariance is None else side.covariance.sum(0))


def _transformed(side: Factors, matrix: Array) -> Factors:
    covariance = None if side.covariance is None else matrix @ side.covariance @ matrix
    return Factors(side.mean @ matrix, covariance)


def _balanced(left: Factors, right: Factors, ridge: Numbers) -> tuple[Factors, Factors, Scalar]:
    """The best pair (U G, V / G), and its gain in log determinants.

    The likelihood does not see G and the ridge is weak, so sweeps alone drift towards it for
    thousands of steps. With the sides' grams A and B, M = G^2 solves M A M - pull M = B.
    """
    surplus = 0 if left.covariance is None else len(left.mean) - len(right.mean)
    a, b, pull = _gram(left), _gram(right), surplus / ridge

    def roots(matrix: Array) -> tuple[Array, Array, Scalar]:
        values, vectors = jnp.linalg.eigh(matrix)
        root = jnp.sqrt(values)
        return (vectors * root) @ vectors.T, (vectors / root) @ vectors.T, jnp.log(values).sum()

    root, inverse_root, _ = roots(a)
    values, vectors = jnp.linalg.eigh(root @ b @ root)
    vectors = inverse_root @ vectors
    g, inverse, log_det = roots((vectors * (pull / 2 + jnp.sqrt(pull**2 / 4 + values))) @ vectors.T)
    gain = pull * log_det + jnp.trace(a + b - g @ a @ g - inverse @ b @ inverse)
    # Rounding spoils the answer when a factor has shrunk to nothing.
    g, inverse = (jnp.where(gain > 0, m, jnp.eye(len(a), dtype=a.dtype)) for m in (g, inverse))
    return (
        _transformed(left, g),
        _transformed(right, inverse),
        jnp.where(gain > 0, surplus * log_det, 0),
    )


def em_step(state: State, problem: Problem) -> tuple[State, Scalar]:
    """The next state, and the penalised log-likelihood of the given one."""
    values, is_seen, shapes, ridge, floor, nodes, penalty, rounds = problem
    with full_precision():
        binned = histogram(energies(values, state.left, state.right) + floor, is_seen, nodes)
        sample = noise.Sample(shapes, nodes ** (shapes[:, None] / 2), binned.masses)
        count = binned.masses.sum()
        objective = (
            noise.log_densities(state.mixture, sample) @ binned.masses
            + count * (state.entropy - noise.penalty_per_entry(state.mixture, penalty))
            - ridge / 2 * jnp.trace(_gram(state.left) + _gram(state.right))
        )

        mixture = lax.fori_loop(
            0, rounds, lambda _, m: noise.update(m, sample, penalty), state.mixture
        )
        weights = jnp.maximum(-2 * binned.slopes(nodes, noise.log_densities(mixture, sample)), 0)
        left, right, log_det = sweep(values, weights, state.right, ridge)
        left, right, gain = _balanced(left, right, ridge)

    factors = left.mean.size + right.mean.size
    entropy = (log_det + gain + factors * (1 + jnp.log(ridge))) / (2 * count)
    return State(
        left, right, mixture, state.entropy if left.covariance is None else entropy
    ), objective
