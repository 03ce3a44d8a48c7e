"""Plans, log masses and moments for whole data sets, a cache-sized chunk of rows at a time."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from qmix.data.boxes import Boxes, Kind, checked_data
from qmix.integrate.conditional import Moments, box_moments
from qmix.integrate.cubature import Effort, box_log_mass, box_scores
from qmix.integrate.exact import exact_log_mass, exact_scores
from qmix.integrate.lattice import MAX_POINTS
from qmix.integrate.law import Cells, Law, RowScores
from qmix.integrate.plan import RowPlan, plan_rows
from qmix.integrate.standard import (
    Model,
    Standard,
    cast,
    check_match,
    location,
    to_cells,
    working_dtype,
)
from qmix.special.arrays import add_origin, namespace, varying_like
from qmix.special.sums import full_precision

DEFAULT_POINTS = 1024
CHUNK_POINTS = 2048
"""Rows times points in one block of walks: its arrays then stay in a core's cache."""
ACCELERATOR_CHUNK_POINTS = 2**18
"""Enough to fill a GPU, in a few dozen MiB for each column."""


@final
class Plan(eqx.Module):
    """Orderings, proposals and shifts for the rows of one data set. See `make_plan`."""

    rows: RowPlan | None
    points: int = eqx.field(static=True)


def chunk_shape(rows: int, dim: int, points: int) -> tuple[int, Effort]:
    """The rows in a chunk, and how its points split into blocks."""
    walks = CHUNK_POINTS
    if jax.default_backend() != "cpu":  # each row holds dim^2 numbers besides its walks
        walks = ACCELERATOR_CHUNK_POINTS >> (dim // 32).bit_length() * 2
    lanes = min(walks // (64 if dim == 1 else 8), max(16, 1 << (rows - 1).bit_length()))
    size = min(points, walks // lanes)
    return lanes, Effort(size, points // size)


def pad_rows(tree: Any, lanes: int) -> Any:
    """Splits the last axis, rows, into chunks (first) of `lanes` (last), repeating the end."""

    def split(leaf: Array) -> Array:
        padding = [(0, 0)] * (leaf.ndim - 1) + [(0, -leaf.shape[-1] % lanes)]
        padded = jnp.pad(leaf, padding, mode="edge")
        return jnp.moveaxis(padded.reshape(*leaf.shape[:-1], -1, lanes), -2, 0)

    return jax.tree.map(split, tree)


def map_rows(function: Callable, lanes: int, *arguments: Any) -> Any:
    """Applies a function to chunks of arguments that have rows last, and joins its results."""
    rows = jax.tree.leaves(arguments)[0].shape[-1]
    results = lax.map(jax.checkpoint(lambda chunk: function(*chunk)), pad_rows(arguments, lanes))
    return jax.tree.map(
        lambda leaf: jnp.moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], -1)[..., :rows], results
    )


def row_scores(
    law: Law, cells: Cells, plan: RowPlan | None, effort: Effort, kind: Kind
) -> RowScores:
    if kind != "cells":
        return exact_scores(law, cells, kind == "gaps")
    assert plan is not None
    return box_scores(law, cells, plan, effort)


def enter(model: Model, data: Boxes) -> tuple[Standard, Law, Cells, Array]:
    """Standardises outside any `jit` of ours, which would round NumPy float64 first."""
    standard = model.standardized()
    check_match(standard, checked_data(data))
    dtype = working_dtype(standard, data)
    cells, log_jacobian = to_cells(standard, data, dtype)
    return standard, cast(standard.law, dtype), cells, jnp.asarray(log_jacobian, dtype)


@eqx.filter_jit
def plan_cells(law: Law, cells: Cells, key: PRNGKeyArray) -> RowPlan:
    dim, rows = cells.lower.shape
    shifts = jax.random.bits(key, (dim + 1, rows), jnp.uint32)
    lanes = chunk_shape(rows, dim, 1)[0]
    law, cells, shifts = varying_like(lax.stop_gradient((law, cells, shifts)), law, cells, shifts)
    return map_rows(lambda *chunk: plan_rows(law, *chunk, reorder=True), lanes, cells, shifts)


def as_key(key: PRNGKeyArray | int | None) -> PRNGKeyArray:
    return jax.random.key(key or 0) if key is None or isinstance(key, int | np.integer) else key


def _power_of_two(points: int) -> int:
    if not 1 <= points <= MAX_POINTS:
        raise ValueError(f"points must be from 1 to {MAX_POINTS}, not {points}.")
    return 1 << (int(points) - 1).bit_length()


def make_plan(
    model: Model, data: Boxes, *, key: PRNGKeyArray | None = None, points: int = 64
) -> Plan:
    """Fixes how each row is integrated, so that log masses are smooth in the parameters.

    The plan is tuned to `model`. It stays unbiased at other parameters, but gets less precise:
    make a new one after a large move.

    Args:
        model: A family, or `Parameters`.
        data: The rows that the plan is for.
        key: Shifts the lattice. It may be traced.
        points: For each row. Rounded up to a power of two.
    """
    _, law, cells, _ = enter(model, data)
    rows = plan_cells(law, cells, as_key(key)) if data.kind == "cells" else None
    return Plan(rows, _power_of_two(points))


def check_plan(plan: Plan, data: Boxes) -> None:
    shape = None if plan.rows is None else plan.rows.tilt.shape[::-2]
    if data.kind == "cells" and shape != data.lower.shape:
        raise ValueError(
            f"The plan was made for other data: its shape is {shape}, not {data.lower.shape}."
        )


@eqx.filter_jit
def integrate(kernel: Callable, law: Law, cells: Cells, plan: Plan, *others: Array) -> Any:
    dim, rows = cells.lower.shape
    lanes, effort = chunk_shape(rows, dim, plan.points)
    law, cells, plan = varying_like((law, cells, plan), law, cells, plan)
    return map_rows(lambda *chunk: kernel(law, *chunk, effort), lanes, cells, plan.rows, *others)


@eqx.filter_jit
def exact_rows(law: Law, cells: Cells, gaps: bool) -> Float[Array, " rows"]:
    lanes = chunk_shape(cells.lower.shape[1], 2, 1)[0]
    law, cells = varying_like((law, cells), law, cells)
    with full_precision():
        return map_rows(lambda chunk: exact_log_mass(law, chunk, gaps), lanes, cells)


def _given_or_new(
    plan: Plan | None, law: Law, cells: Cells, data: Boxes, key: PRNGKeyArray | None, points: int
) -> Plan:
    if plan is None or (plan.rows is None and data.kind != "cells"):
        return Plan(
            plan_cells(law, cells, as_key(key)), _power_of_two(plan.points if plan else points)
        )
    check_plan(plan, data)
    return plan


def log_mass(
    model: Model, data: Boxes, plan: Plan | None, key: PRNGKeyArray | None, points: int
) -> Float[Array, " rows"]:
    _, law, cells, log_jacobian = enter(model, data)
    if data.kind != "cells":
        return log_jacobian + exact_rows(law, cells, data.kind == "gaps")
    plan = _given_or_new(plan, law, cells, data, key, points)
    integral = integrate(box_log_mass, law, cells, plan)
    return jnp.where(cells.missing.all(0), 0, log_jacobian + integral)


def moments(
    model: Model, data: Boxes, plan: Plan | None, key: PRNGKeyArray | None, points: int
) -> Moments:
    standard, law, cells, _ = enter(model, data)
    plan = _given_or_new(plan, law, cells, data, key, points)
    mean, covariance, z, inverse_z = integrate(box_moments, law, cells, plan)
    scale = jnp.asarray(standard.scale, mean.dtype)
    origin = location(standard, data)
    mean = add_origin(origin, jnp.where(cells.exact, 0, mean).T * scale)
    mean = namespace(mean, data).where(data.is_exact, data.lower, mean)
    return Moments(mean, jnp.moveaxis(covariance, -1, 0) * scale * scale[:, None], z, inverse_z)
