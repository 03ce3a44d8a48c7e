"""Log masses and scores of boxes: walks over blocks of lattice points, averaged in log space."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from qmix.integrate.factor import Frame, make_frame
from qmix.integrate.lattice import uniforms
from qmix.integrate.law import Cells, Law, Mixing, RowScores, stack_leaves
from qmix.integrate.plan import RowPlan, follow_prior, tilt_at
from qmix.integrate.walk import Axes, Paths, Points, Walk, pull_back, walk
from qmix.special.arrays import varying_like
from qmix.special.quadrature import midpoints, standard_score
from qmix.special.sums import combine, full_precision

_UNROLLED_POINTS = 8


class Effort(NamedTuple):
    """`blocks` runs of `size` points. Reverse mode needs `blocks` to be a Python integer."""

    size: int
    blocks: int | Array


class Block(NamedTuple):
    """One block of walks, with weights that are not yet normalised."""

    path: Walk
    weight: Points
    mixing_u: Points


def mixing_nodes(mixing: Mixing, u: Array, posterior: Array, dim: int) -> tuple[Array, Array]:
    return mixing.nodes(u, follow_prior(mixing, posterior), quadrature=dim == 1)


def average(
    law: Law, axes: Axes, plan: RowPlan, effort: Effort, summarise: Callable[[Block], Any]
) -> tuple[Float[Array, " rows"], Any]:
    """Each row's log mass, and the posterior means of what `summarise` sums over a block.

    One column needs no random points: its only integral, in log z, is taken by quadrature.
    """
    dim, _, rows = plan.tilt.shape
    if dim == 1:
        effort = Effort(law.mixing.quadrature_nodes, 1)

    def visit(index: Array, top: Array) -> tuple[Array, Any]:
        if dim == 1:
            mixing_u = jnp.broadcast_to(midpoints(effort.size, top), (effort.size, rows))
            u = jnp.full_like(mixing_u, 0.5)[None]
        else:
            assert plan.shifts is not None
            mixed = law.mixing.quadrature_nodes > 1
            mixing_u, u = uniforms(index, effort.size, plan.shifts, top.dtype, mixed)
        log_z, log_weight = mixing_nodes(law.mixing, mixing_u, plan.posterior, dim)
        path = walk(axes, tilt_at(plan.tilt, standard_score(mixing_u)), u, log_z)
        log_weight = log_weight + path.log_weight
        top = jnp.maximum(top, lax.stop_gradient(log_weight).max(0))
        weight = jnp.exp(log_weight - top)
        return top, (weight.sum(0), summarise(Block(path, weight, mixing_u)))

    lowest = jnp.full(rows, jnp.finfo(plan.tilt.dtype).min, plan.tilt.dtype)
    lowest = varying_like(lowest, axes)
    visit_once = jax.jit(visit)  # traced once, for its shapes and for the loop

    @jax.checkpoint
    def add(index: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
        old_top, old = state
        top, new = visit_once(jnp.asarray(index, jnp.int32), old_top)
        decay = jnp.exp(old_top - top)
        return top, jax.tree.map(lambda a, b: a * decay + b, old, new)

    shapes = visit_once.eval_shape(jnp.zeros((), jnp.int32), lowest)[1]
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    top, (total, sums) = lax.fori_loop(0, effort.blocks, add, (lowest, varying_like(zeros, axes)))
    count = jnp.asarray(effort.size * effort.blocks, total.dtype)
    return top + jnp.log(total / count), jax.tree.map(lambda leaf: leaf / total, sums)


def outer_sum(left: Paths, right: Paths) -> Float[Array, "dim dim rows"]:
    """The sum over points of left_i right_k."""
    dim, points, rows = left.shape
    shape = (dim, min(points, _UNROLLED_POINTS), -1, rows)
    left, right = (side.reshape(shape).swapaxes(0, 1) for side in (left, right))
    return combine(left[:, :, None], right[:, None]).sum(2)


def prepare(law: Law, cells: Cells, plan: RowPlan) -> tuple[Frame, Axes]:
    frame = make_frame(law.chol, plan.order)
    return frame, frame.axes(cells, law.skew)


def box_log_mass(law: Law, cells: Cells, plan: RowPlan, effort: Effort) -> Float[Array, " rows"]:
    """Its derivatives come from `box_scores`, which compiles far faster than autodiff's."""

    @jax.custom_jvp
    def log_mass(law: Law, cells: Cells, plan: RowPlan) -> Array:
        return average(law, prepare(law, cells, plan)[1], plan, effort, lambda _: None)[0]

    @log_mass.defjvp
    def log_mass_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        (law, cells, plan), (d_law, d_cells, _) = primals, tangents
        scores = box_scores(law, cells, plan, effort)
        with full_precision():
            return scores.log_mass, _change(scores, law, cells, d_law, d_cells)

    return log_mass(law, cells, plan)


def _change(scores: RowScores, law: Law, cells: Cells, d_law: Law, d_cells: Cells) -> Array:
    """The change of each log mass, to first order."""
    identity = jnp.eye(len(law.chol), dtype=law.chol.dtype)
    inverse = solve_triangular(law.chol, identity, lower=True)
    change = 2 * jnp.tensordot(inverse @ d_law.chol, scores.scatter)
    if d_law.skew is not None:
        change += inverse @ d_law.skew @ scores.skew
    if len(scores.mixing):
        change += (
            jnp.concatenate([d.ravel() for d in jax.tree.leaves(d_law.mixing)]) @ scores.mixing
        )
    # The scores of a narrow cell's ends would cancel, so it moves by its shift and its width.
    narrow = cells.width <= 1
    by_lower = jnp.where(narrow, -inverse.T @ scores.loc, scores.lower)
    d_upper = jnp.where(narrow, d_cells.width, d_cells.upper)
    return change + (by_lower * d_cells.lower + scores.upper * d_upper).sum(0)


def box_scores(law: Law, cells: Cells, plan: RowPlan, effort: Effort) -> RowScores:
    frame, axes = prepare(law, cells, plan)
    dim = len(law.chol)

    def mixing_score(u: Array, posterior: Array, by_log_z: Array, weight: Array) -> Mixing:
        _, transpose = jax.vjp(lambda law: mixing_nodes(law, u, posterior, dim), law.mixing)
        return transpose((by_log_z, weight))[0]

    def summarise(block: Block) -> dict[str, Array]:
        path, weight, mixing_u = block
        back = pull_back(axes, path, weight)
        inverse_root = path.inverse_root
        root = 1 / inverse_root
        by_log_z = back.log_diagonal.sum(0) / 2
        if axes.skew is not None:
            by_log_z -= root * combine((axes.skew / axes.diagonal)[:, None], back.shift)
        by_mixing = jax.vmap(mixing_score, 1)(mixing_u, plan.posterior, by_log_z, weight)
        return {
            "loc": (back.whitened_mean * inverse_root).sum(1),
            "skew": (back.whitened_mean * root).sum(1),
            "below": outer_sum(back.whitened_mean, path.draws),
            "diagonal": back.log_diagonal.sum(1),
            "mixing": stack_leaves(by_mixing, weight[0]),
            "shift": (back.shift * inverse_root).sum(1),
            "upper": (back.upper * inverse_root).sum(1),
            "z": (weight * root * root).sum(0),
            "inverse_z": (weight * inverse_root * inverse_root).sum(0),
        }

    log_mass, mean = average(law, axes, plan, effort, summarise)
    below = jnp.tri(dim, k=-1, dtype=bool)[:, :, None]
    scatter = jnp.where(below, mean["below"], mean["below"].swapaxes(0, 1))
    scatter = jnp.where(jnp.eye(dim, dtype=bool)[:, :, None], mean["diagonal"], scatter)
    return RowScores(
        log_mass,
        frame.to_shared(mean["loc"]),
        frame.to_shared(mean["skew"]),
        frame.matrix_to_shared(scatter / 2),
        mean["mixing"],
        frame.restore((mean["shift"] - mean["upper"]) / axes.diagonal),
        frame.restore(mean["upper"] / axes.diagonal),
        mean["z"],
        mean["inverse_z"],
    )
