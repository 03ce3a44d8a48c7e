"""The E-step: the weighted sums over rows that the CM-steps need."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Scalar

from qmix.data.boxes import Boxes
from qmix.integrate.law import RowScores
from qmix.integrate.rows import Plan, chunk_shape, pad_rows, row_scores
from qmix.integrate.standard import Standard, threshold_places, to_cells


class Statistics(NamedTuple):
    """Weighted sums over rows, with scores whitened as in `RowScores`.

    The regressors of x are 1, the covariates, and z if the family is skewed. The "slow"
    parameters, shape and thresholds, are those that EM hardly moves.
    """

    weight: Scalar
    log_likelihood: Scalar
    regression_score: Float[Array, "regressors dim"]
    regressor_moments: Float[Array, "regressors regressors"]
    """E[regressor regressor' / z]."""
    scatter_score: Float[Array, "dim dim"]
    slow_score: Float[Array, " slow"]
    slow_information: Float[Array, "slow slow"]


def threshold_scores(
    scores: RowScores, level: Float[Array, "dim rows"], cuts: tuple[int, ...]
) -> Float[Array, "thresholds rows"]:
    """Each row's derivative in each threshold, in the law's units."""
    column, index = threshold_places(cuts)
    level, index = level[column], index[:, None]
    from_below = jnp.where(level == index, scores.upper[column], 0)
    return jnp.where(level == index + 1, scores.lower[column], from_below)


def e_step(
    standard: Standard, data: Boxes, plan: Plan, shape_jacobian: Float[Array, "leaves free"]
) -> Statistics:
    law = standard.law
    cells, log_jacobian = to_cells(standard, data, law.chol.dtype)
    lanes, effort = chunk_shape(data.rows, data.dim, plan.points)
    design = jnp.ones((1, data.rows), law.chol.dtype)
    if data.covariates is not None:
        design = jnp.concatenate([design, data.covariates.T])
    weights = jnp.where(data.is_missing.all(1), 0, data.weights)
    row_plan = plan.rows if data.kind == "cells" else None

    @jax.checkpoint
    def chunk_sums(chunk: tuple) -> Statistics:
        (cells, row_plan, design, level), weight = chunk
        scores = row_scores(law, cells, row_plan, effort, data.kind)
        weighted = design * weight
        regression = weighted @ scores.loc.T
        moments = (weighted * scores.mixing_inverse_mean) @ design.T
        if law.skew is not None:
            regression = jnp.concatenate([regression, (scores.skew @ weight)[None]])
            cross, z = weighted.sum(1, keepdims=True), scores.mixing_mean @ weight
            moments = jnp.block([[moments, cross], [cross.T, z]])
        slow = jnp.concatenate(
            [shape_jacobian.T @ scores.mixing, threshold_scores(scores, level, data.cuts)]
        )
        return Statistics(
            weight.sum(),
            scores.log_mass @ weight,
            regression,
            moments,
            scores.scatter @ weight,
            slow @ weight,
            lax.stop_gradient((slow * weight) @ slow.T),
        )

    chunks = pad_rows((cells, row_plan, design, data.lower.T), lanes)
    padded_weights = jnp.pad(weights, (0, -data.rows % lanes)).reshape(-1, lanes)
    sums = jax.tree.map(lambda leaf: leaf.sum(0), lax.map(chunk_sums, (chunks, padded_weights)))
    return sums._replace(log_likelihood=sums.log_likelihood + log_jacobian @ weights)
