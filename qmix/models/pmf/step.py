"""The EM map of the latent class model, P(x) = sum_k weights_k prod_n factors_n[x_n, k]."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Scalar

from qmix.models.pmf.cells import Cells
from qmix.special.arrays import Numbers

SMALLEST = 1e-300
"""The floor of a probability inside a logarithm: maxima often have exact zeros."""

_UNCHECKED = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Classes(NamedTuple):
    """The parameters, with the variables' factors stacked. Padding is zero."""

    weights: Float[Numbers, " rank"]
    factors: Float[Numbers, "levels rank"]


class Problem(NamedTuple):
    cells: Cells
    smoothing: Float[Numbers, ""]
    is_class: Bool[Numbers, " rank"]
    """False for padding."""


def _log_joint(classes: Classes, log_factors: Array, cells: Cells) -> Float[Array, "rows rank"]:
    by_pair = log_factors[cells.level]
    table = jnp.zeros_like(by_pair).at[cells.cell].add(by_pair)

    def add_group(group: int, total: Array) -> Array:
        return total + table.at[cells.of_rows[group]].get(**_UNCHECKED)

    prior = jnp.tile(jnp.log(classes.weights), (len(cells.weights), 1))
    return lax.fori_loop(0, cells.groups, add_group, prior)


def _level_counts(shares: Float[Array, "rows rank"], cells: Cells) -> Float[Array, "levels rank"]:
    def add_group(group: int, table: Array) -> Array:
        return table.at[cells.of_rows[group]].add(shares, **_UNCHECKED)

    def zeros(length: int) -> Array:
        return jnp.zeros((length, shares.shape[1]), shares.dtype)

    table = lax.fori_loop(0, cells.groups, add_group, zeros(len(cells.cell)))
    return zeros(len(cells.variable)).at[cells.level].add(table[cells.cell])


def em_step(classes: Classes, problem: Problem) -> tuple[Classes, Scalar]:
    """The next parameters, and at the given ones log-likelihood + smoothing * sum(log factors)."""
    cells, smoothing, is_class = problem
    is_real = (cells.variable >= 0)[:, None] & is_class
    floor = max(SMALLEST, float(jnp.finfo(classes.factors.dtype).tiny))
    log_factors = jnp.where(is_real, jnp.log(jnp.maximum(classes.factors, floor)), 0)

    log_joint = _log_joint(classes, log_factors, cells)
    peak = log_joint.max(1)
    joint = jnp.exp(log_joint - peak[:, None])
    mass = joint.sum(1)
    objective = (jnp.log(mass) + peak) @ cells.weights + smoothing * log_factors.sum()
    scale = cells.weights / mass

    def sum_in_variable(values: Array) -> Array:
        return jnp.zeros_like(values).at[cells.variable].add(values)[cells.variable]

    counts = _level_counts(joint * scale[:, None], cells) + smoothing
    counts = jnp.where(sum_in_variable(counts) > 0, counts, 1)  # uniform, for lack of data
    factors = jnp.where(is_real, counts / sum_in_variable(counts), 0)
    sizes = scale @ joint
    return Classes(sizes / sizes.sum(), factors), objective
