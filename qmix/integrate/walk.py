"""The box integral by separation of variables, and its adjoint.

With x = z skew + sqrt(z) C y, coordinate y_j given the earlier ones is a truncated normal. A walk
draws them in turn, and its weight is the product of the intervals' masses. Scores differentiate
through the draws, so they are exact derivatives of the simulated log mass.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from qmix.integrate.law import Cells
from qmix.special.arrays import varying_like
from qmix.special.gig import largest_exponent
from qmix.special.normal import Draw, Slopes, far, truncated_draw
from qmix.special.sums import combine

Points = Float[Array, "points rows"]
Paths = Float[Array, "dim points rows"]
Tilts = Float[Array, "dim #points rows"]


class Axes(NamedTuple):
    """The coordinates in walking order: their cells, and C = diagonal (I + below)."""

    cells: Cells
    skew: Float[Array, "dim #rows"] | None
    below: Float[Array, "dim dim #rows"]
    diagonal: Float[Array, "dim #rows"]


class Walk(NamedTuple):
    log_weight: Points
    draws: Paths
    log_mass_slopes: Slopes
    value_slopes: Slopes
    tilt: Tilts
    inverse_root: Points
    """1 / sqrt(z)."""


class Adjoint(NamedTuple):
    """Derivatives of the weighted log weights of a walk."""

    whitened_mean: Paths
    log_diagonal: Paths
    shift: Paths
    upper: Paths


def standard_interval(
    cells: Cells, skew: Array | None, deviation: Array, mean: Array, inverse_root: Array
) -> tuple[Array, Array, Array]:
    """Finite bounds and the width of y_j, whose conditional `mean` is in its own units."""
    limit = far(mean)
    unit = 1 / deviation
    if skew is not None:
        mean = mean + skew * unit / inverse_root

    def rescale(value: Array, origin: Array | float, infinite: float) -> Array:
        is_open = jnp.isinf(value)
        scaled = jnp.where(is_open, 0, value) * unit * inverse_root - origin
        held = lax.stop_gradient(jnp.where(is_open, infinite, jnp.clip(scaled, -limit, limit)))
        return jnp.where(jnp.abs(held) < limit, scaled, held)  # clip's own gradient is slow

    width = jnp.maximum(rescale(cells.width, 0.0, limit), jnp.finfo(mean.dtype).tiny)
    return rescale(cells.lower, mean, -limit), rescale(cells.upper, mean, limit), width


def draw_coordinate(
    cells: Cells, skew: Array | None, deviation: Array, mean: Array, inverse_root: Array, u: Array
) -> Draw:
    interval = standard_interval(cells, skew, deviation, mean, inverse_root)
    return truncated_draw(*interval, cells.exact, u)


def walk(axes: Axes, tilt: Tilts, u: Paths | None, log_z: Points) -> Walk:
    """Draws y_j from a normal with mean `tilt`, truncated to its interval, for each j in turn.

    Without `u`, each y_j is the mean of its law.
    """
    limit = largest_exponent(log_z)
    inverse_root = jnp.exp(-jnp.clip(log_z, -limit, limit) / 2)

    def step(state: tuple[Paths, Points], inputs: tuple) -> tuple[tuple, tuple[Slopes, Slopes]]:
        draws, log_weight = state
        position, (cells, skew, below, diagonal), tilt, u = inputs
        mean = combine(below[:, None], draws) + tilt
        draw = draw_coordinate(cells, skew, diagonal, mean, inverse_root, half if u is None else u)
        value = -draw.log_mass_slopes.shift if u is None else draw.value
        log_weight = log_weight + draw.log_mass - tilt * (value + tilt / 2)
        draws = draws.at[position].set(value + tilt)
        return (draws, log_weight), (draw.log_mass_slopes, draw.value_slopes)

    half = jnp.full_like(log_z, 0.5)
    zeros = jnp.zeros((len(tilt), *log_z.shape), log_z.dtype) if u is None else jnp.zeros_like(u)
    start = varying_like((zeros, zeros[0]), axes)
    (draws, log_weight), slopes = lax.scan(step, start, (jnp.arange(len(tilt)), axes, tilt, u))
    return Walk(log_weight, draws, *slopes, tilt, inverse_root)


def pull_back(axes: Axes, path: Walk, weight: Points) -> Adjoint:
    """Runs a walk backwards, for the derivatives of sum(weight * log_weight)."""

    def step(shifts: Paths, inputs: tuple) -> tuple[Paths, tuple[Paths, ...]]:
        position, column, tilt, draw, mass, value = inputs
        by_draw = -combine(column[:, None], shifts)
        by_offset = by_draw - tilt * weight
        shift, scale, upper = (weight * m + by_offset * v for m, v in zip(mass, value))
        outputs = (by_draw - shift, by_draw * draw - scale - tilt * shift, upper)
        return shifts.at[position].set(shift), outputs

    columns = axes.below.swapaxes(0, 1)
    inputs = (jnp.arange(len(columns)), columns, path.tilt, path.draws, *path[2:4])
    shifts, (mean, diagonal, upper) = lax.scan(
        step, jnp.zeros_like(path.draws), inputs, reverse=True
    )
    return Adjoint(mean, diagonal, shifts, upper)
