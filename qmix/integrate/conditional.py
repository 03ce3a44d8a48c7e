"""What a row's box says about its latent value: moments, probabilities and draws."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from qmix.integrate.cubature import Block, Effort, average, outer_sum, prepare
from qmix.integrate.factor import Frame
from qmix.integrate.lattice import uniforms
from qmix.integrate.law import Cells, Law
from qmix.integrate.plan import RowPlan, follow_prior, tilt_at
from qmix.integrate.walk import Axes, Paths, Walk, standard_interval, walk
from qmix.special.normal import truncated_moments
from qmix.special.quadrature import standard_score
from qmix.special.sums import combine


class Moments(NamedTuple):
    """Each row's moments given its box. One that does not exist is NaN."""

    mean: Float[Array, "rows dim"]
    covariance: Float[Array, "rows dim dim"]
    mixing_mean: Float[Array, " rows"]
    mixing_inverse_mean: Float[Array, " rows"]


def _values(frame: Frame, axes: Axes, draws: Paths, inverse_root: Array) -> Paths:
    """x, in walking order."""
    x = combine(frame.factor.swapaxes(0, 1)[:, :, None], draws[:, None]) / inverse_root
    return x if axes.skew is None else x + axes.skew[:, None] / inverse_root**2


def _moment_limits(law: Law, cells: Cells) -> tuple[Array, Array]:
    """The powers below which the moments of z, and of each entry, exist."""
    bounded = jnp.isfinite(cells.lower) & jnp.isfinite(cells.upper)
    skew = jnp.zeros_like(cells.lower[:, :1]) if law.skew is None else law.skew[:, None]
    # As z grows x runs along the skew. If that leaves the box, the box cuts the tail off.
    cut_off = (
        ((skew > 0) & jnp.isfinite(cells.upper)) | ((skew < 0) & jnp.isfinite(cells.lower))
    ).any(0)
    of_z = jnp.where(cut_off, jnp.inf, law.mixing.tail_index + bounded.sum(0) / 2)
    return of_z, jnp.where(bounded, jnp.inf, jnp.where(skew == 0, 2 * of_z, of_z))


def box_moments(law: Law, cells: Cells, plan: RowPlan, effort: Effort) -> Moments:
    """Moments in the law's units, with rows last.

    No weight depends on the last observed coordinate's draw, or on the missing ones after it.
    Their conditional moments are used in place of draws, which makes many rows exact.
    """
    # Second moments weigh large z more than the mass does, so reach further.
    plan = plan._replace(posterior=plan.posterior.at[1].multiply(1 if len(law.chol) == 1 else 1.5))
    frame, axes = prepare(law, cells, plan)
    dim = len(law.chol)
    position = jnp.arange(dim)[:, None]
    last = jnp.where(axes.cells.missing, 0, position).max(0)

    def at_last(values: Array) -> Array:
        shape = (*values.shape[:-1], len(last))
        index = last.reshape((1,) * (values.ndim - 1) + (-1,))
        return jnp.take_along_axis(jnp.broadcast_to(values, shape), index, 0)[0]

    final_cells, below, diagonal = (
        Cells(*map(at_last, axes.cells)),
        at_last(axes.below),
        at_last(axes.diagonal),
    )
    skew = None if axes.skew is None else at_last(axes.skew)

    def conditional(path: Walk) -> tuple[Paths, Paths]:
        before = combine(below[:, None], path.draws)
        interval = standard_interval(final_cells, skew, diagonal, before, path.inverse_root)
        mean, variance = truncated_moments(*interval, final_cells.exact)
        is_last, is_after = (position == last)[:, None], (position > last)[:, None]
        draws = jnp.where(is_last, mean, jnp.where(is_after, 0, path.draws))
        variances = jnp.where(is_last, variance, is_after) / path.inverse_root**2
        return _values(frame, axes, draws, path.inverse_root), variances

    # Measure from the point of the box nearest to the location, so that squares do not cancel.
    origin = jnp.clip(0, axes.cells.lower, axes.cells.upper)

    def summarise(block: Block) -> tuple[Array, ...]:
        x, variances = conditional(block.path)
        weight, z = block.weight, block.path.inverse_root**-2
        offset = jnp.where(axes.cells.exact[:, None] | (weight == 0), 0, x - origin[:, None])
        weighted = weight * offset
        sums = (weighted.sum(1), outer_sum(weighted, offset), (weight * variances).sum(1))
        return *sums, (weight * z).sum(0), (weight / z).sum(0)

    offset, square, variances, z, inverse_z = average(law, axes, plan, effort, summarise)[1]
    columns = frame.factor.swapaxes(0, 1)
    spread = combine((columns * variances[:, None])[:, :, None], columns[:, None])
    covariance = square - offset[:, None] * offset + spread
    restore = jax.vmap(frame.restore)
    covariance = restore(restore(covariance).swapaxes(0, 1))
    of_z, of_x = _moment_limits(law, cells)
    known = cells.exact[:, None] | cells.exact
    return Moments(
        jnp.where(of_x > 1, frame.restore(origin + offset), jnp.nan),
        jnp.where(known, 0, jnp.where(1 / of_x[:, None] + 1 / of_x < 1, covariance, jnp.nan)),
        jnp.where(of_z > 1, z, jnp.nan),
        inverse_z,
    )


def missing_distribution(
    law: Law, cells: Cells, plan: RowPlan, edges: Float[Array, "edges dim rows"], effort: Effort
) -> Float[Array, "edges dim rows"]:
    """P(x < edge | box) for the missing entries, which are normal given the draws of the others."""
    frame, axes = prepare(law, cells, plan)
    missing, edges = axes.cells.missing, jax.vmap(frame.arrange)(edges)
    variance = (frame.factor**2 * missing).sum(1)
    deviation = jnp.sqrt(jnp.where(missing, variance, 1))[:, None]

    def summarise(block: Block) -> Array:
        inverse_root = block.path.inverse_root
        mean = _values(frame, axes, jnp.where(missing[:, None], 0, block.path.draws), inverse_root)
        return (block.weight * ndtr((edges[:, :, None] - mean) * inverse_root / deviation)).sum(2)

    return jax.vmap(frame.restore)(average(law, axes, plan, effort, summarise)[1])


def box_draw(law: Law, cells: Cells, plan: RowPlan, effort: Effort) -> Float[Array, "dim rows"]:
    """One draw of x in each box: one of a block of walks, chosen by weight.

    The plan's last shift is the uniform that makes the choice.
    """
    frame, axes = prepare(law, cells, plan)
    assert plan.shifts is not None
    mixing_u, u = uniforms(jnp.zeros((), int), effort.size, plan.shifts[:-1], law.chol.dtype, True)
    log_z, log_weight = law.mixing.nodes(mixing_u, follow_prior(law.mixing, plan.posterior), False)
    path = walk(axes, tilt_at(plan.tilt, standard_score(mixing_u)), u, log_z)
    shares = jnp.cumsum(jax.nn.softmax(log_weight + path.log_weight, axis=0), axis=0)
    chosen = (shares[:-1] < plan.shifts[-1] * 2.0**-32).sum(0, keepdims=True)
    draws = jnp.take_along_axis(path.draws, chosen[None], 1)
    return frame.restore(
        _values(frame, axes, draws, jnp.take_along_axis(path.inverse_root, chosen, 0))[:, 0]
    )
