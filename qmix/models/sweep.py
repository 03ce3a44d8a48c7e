"""Half a sweep of weighted least squares for a low-rank matrix.

With the other side's factors v_j held, each row's u minimises

    sum_j w_j E (e_j - u . v_j)^2 / 2 + (u - prior mean)' prior precision (u - prior mean) / 2.

The expectation is over v_j when those have covariances, as in variational Bayes.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from qmix.special.sums import full_precision


class Factors(NamedTuple):
    """One side of a factorization. Without covariances the factors are points."""

    mean: Float[Array, "rows rank"]
    covariance: Float[Array, "rows rank rank"] | None = None

    def second_moment(self) -> Float[Array, "rows rank rank"]:
        outer = self.mean[:, :, None] * self.mean[:, None]
        return outer if self.covariance is None else outer + self.covariance


class Equations(NamedTuple):
    """Each row's normal equations, gram u = moment."""

    gram: Float[Array, "rows rank rank"]
    moment: Float[Array, "rows rank"]


def dense_equations(
    weights: Float[Array, "rows columns"], targets: Float[Array, "rows columns"], other: Factors
) -> Equations:
    """As two matrix products. A missing entry has weight 0 and any finite target."""
    columns, rank = other.mean.shape
    with full_precision():
        gram = weights @ other.second_moment().reshape(columns, rank * rank)
        return Equations(gram.reshape(-1, rank, rank), (weights * targets) @ other.mean)


def with_prior(
    equations: Equations, precision: ArrayLike, mean: Float[Array, "#rows rank"] | None = None
) -> Equations:
    """Adds a normal prior. Its precision is a ridge, a ridge for each factor, or a matrix."""
    gram, moment = equations
    matrix = jnp.asarray(precision, jnp.result_type(gram))
    if matrix.ndim < 2:
        matrix = matrix * jnp.eye(gram.shape[-1], dtype=matrix.dtype)
    with full_precision():
        return Equations(gram + matrix, moment if mean is None else moment + mean @ matrix)


def solve(equations: Equations) -> tuple[Factors, Float[Array, " rows"]]:
    """Each row's solution, the inverse of its gram, and the log determinant of that inverse.

    This is Gauss-Jordan elimination across rows: batched LAPACK is slower, and can hang.
    """
    gram, moment = equations
    rank = gram.shape[-1]
    table = jnp.concatenate([gram, moment[:, :, None]], -1).transpose(1, 2, 0)
    floor = jnp.finfo(gram.dtype).eps * jnp.diagonal(gram, axis1=1, axis2=2).T

    def eliminate(k: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, log_det = state
        pivot = jnp.maximum(table[k, k], floor[k])  # rounding must not make it negative
        in_row, in_column = (jnp.arange(rank) == k)[:, None], (jnp.arange(rank + 1) == k)[:, None]
        row = jnp.where(in_column, 1, table[k]) / pivot
        column = jnp.where(in_row, -1, table[:, k])
        rest = jnp.where(in_row[:, None] | in_column, 0, table)
        return rest - column[:, None] * row, log_det - jnp.log(pivot)

    table, log_det = lax.fori_loop(0, rank, eliminate, (table, jnp.zeros_like(floor[0])))
    table = table.transpose(2, 0, 1)
    return Factors(table[:, :, rank], table[:, :, :rank]), log_det
