"""The CM-steps, written as moves from the current parameters.

By Fisher's identity the E-step's moments are scores: with r = x - loc - z skew,

    mean E[r / z] = scatter dl/dloc      mean E[r] = scatter dl/dskew
    mean E[r r' / z] = scatter + 2 scatter (dl/dscatter) scatter

Matrices that only set a step's length carry no gradient: at a fixed point they multiply zero.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from qmix.ecm.constraints import Held
from qmix.ecm.expectation import Statistics
from qmix.ecm.shapes import ShapeChart
from qmix.ecm.structure import Form, Structured
from qmix.families.parameters import Values
from qmix.integrate.standard import Standard, threshold_places

Matrix = Float[Array, "_ _"]

_LONGEST_SHAPE_STEP = 0.5
_STRUCTURE_STEPS = 3


def _solve_free(matrix: Matrix, vector: Array, free: np.ndarray) -> Array:
    """Solves a positive semidefinite system in the free entries; the others are 0."""
    index = np.flatnonzero(free)
    if not len(index):
        return jnp.zeros_like(vector)
    block = lax.stop_gradient(matrix)[np.ix_(index, index)]
    size = jnp.sqrt(jnp.where(jnp.diagonal(block) > 0, jnp.diagonal(block), 1))
    ridge = 10 * jnp.finfo(block.dtype).eps * jnp.eye(len(index), dtype=block.dtype)
    solution = jnp.linalg.solve(block / size / size[:, None] + ridge, vector[index] / size) / size
    return jnp.zeros_like(vector).at[index].set(solution)


def _scatter_move(change: Matrix, chol: Matrix, held: np.ndarray) -> Matrix:
    """Whitened `change` in the law's units: projected off held entries, and kept definite."""
    i, j = np.nonzero(np.tril(held))
    if len(i):
        unit = chol @ chol.T
        gram = unit[np.ix_(i, i)] * unit[np.ix_(j, j)] + unit[np.ix_(i, j)] * unit[np.ix_(j, i)]
        push = jnp.linalg.solve(gram, (chol @ change @ chol.T)[i, j])
        push = jnp.zeros_like(change).at[i, j].set(push)
        change = change - chol.T @ (push + push.T) @ chol
    # Unlike a sample moment, a simulated score can ask for an indefinite scatter.
    lowest = jnp.linalg.eigvalsh(lax.stop_gradient(change))[0]
    length = jnp.where(lowest > 10 * jnp.finfo(chol.dtype).eps - 1, 1, -0.5 / lowest)
    move = length * chol @ change @ chol.T
    return jnp.where(held, 0, (move + move.T) / 2)


def normal_steps(
    values: Values, standard: Standard, sums: Statistics, held: Held, form: Form | None
) -> Values:
    """Location, coefficients and skew together by weighted regression, then the scatter."""
    chol, scale = standard.law.chol, standard.scale
    dim = len(chol)
    names = [name for name in ("loc", "coef", "skew") if name in values]
    score, moments = sums.regression_score / sums.weight, sums.regressor_moments / sums.weight
    if "skew" in values:
        # E z can be infinite for a skew t, and would stall the step. It only sets a length.
        moments = moments.at[-1, -1].min(10 / moments[0, 0])
    inverse = solve_triangular(chol, jnp.eye(dim, dtype=chol.dtype), lower=True)
    free = ~np.concatenate([held[name].ravel() for name in names])
    move = _solve_free(jnp.kron(moments, inverse.T @ inverse), (score @ inverse).ravel(), free)
    move = move.reshape(score.shape)
    pieces = jnp.split(move * scale, np.cumsum([values[name].size // dim for name in names])[:-1])
    stepped = {name: values[name] + p.reshape(values[name].shape) for name, p in zip(names, pieces)}

    if not held["scatter"].all():
        move = move @ inverse.T
        change = 2 * sums.scatter_score / sums.weight
        change += move.T @ moments @ move - score.T @ move - move.T @ score
        change = _scatter_move(change, chol, held["scatter"] & (form is None))
        stepped["scatter"] = values["scatter"] + change * (scale * scale[:, None])
        if form:
            current = Structured.near(form, values["scatter"], np.diagonal(held["scatter"]))
            stepped["scatter"] = current.towards(stepped["scatter"], _STRUCTURE_STEPS).scatter
    return stepped


def slow_steps(
    values: Values,
    standard: Standard,
    sums: Statistics,
    held: Held,
    chart: ShapeChart,
    cuts: tuple[int, ...],
) -> tuple[Array, Values]:
    """Shape coordinates and thresholds, by one scoring step on the observed likelihood (ECME)."""
    count = len(chart.free)
    free = np.concatenate([np.ones(count, bool), ~held.get("thresholds", np.zeros(0, bool))])
    move = _solve_free(sums.slow_information, sums.slow_score, free)
    size = jnp.abs(move).max(initial=0) / _LONGEST_SHAPE_STEP
    stepped = {}
    if "thresholds" in values:
        columns = threshold_places(cuts)[0]
        shift = move[count:] * standard.scale[columns]
        closing = -jnp.diff(shift) / jnp.diff(values["thresholds"])
        size = jnp.maximum(size, 2 * jnp.where(np.diff(columns) == 0, closing, 0).max(initial=0))
        stepped["thresholds"] = values["thresholds"] + shift / lax.stop_gradient(
            jnp.maximum(size, 1)
        )
    coordinates = chart.encode(values) + move[:count] / lax.stop_gradient(jnp.maximum(size, 1))
    return jnp.clip(coordinates, *chart.box.astype(move.dtype)).astype(move.dtype), stepped
