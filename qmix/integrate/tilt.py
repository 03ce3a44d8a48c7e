"""The tilt at which a walk's log weight is flat in its draws (Botev's saddle point).

There each coordinate is shifted by the pull of the intervals after it. That tilt maximises the log
weight of the walk through the means, so Newton steps can be judged by it. A step that is judged
only by its residual can end, near a singular scatter, on a tilt that misses the box's mass.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from qmix.integrate.walk import Axes, Paths, Points, walk
from qmix.special.arrays import varying_like
from qmix.special.sums import combine

_TOLERANCE = 0.02
"""Twice the log weight that a row may leave ungained."""
_MOST_STEPS, _MOST_PRODUCTS = 24, 6


def _imbalance(below: Array, stiffness: Paths, pulls: Paths, tilt: Paths) -> Paths:
    """How far each tilt falls short of the later pulls, once the later tilts have caught up."""

    def step(pulls: Paths, inputs: tuple) -> tuple[Paths, Points]:
        position, column, own, old = inputs
        gap = combine(column[:, None], pulls) - old
        return pulls.at[position].add(-own * gap), gap

    inputs = (jnp.arange(len(tilt)), below.swapaxes(0, 1), stiffness, tilt)
    return lax.scan(step, pulls, inputs, reverse=True)[1]


def _response(below: Array, stiffness: Paths, change: Paths) -> Paths:
    """How much each interval's pull falls, when a change of the tilt moves the earlier means."""

    def step(moves: Paths, inputs: tuple) -> tuple[Paths, Points]:
        position, row, own, shift = inputs
        fall = own * combine(row[:, None], moves)
        return moves.at[position].set((1 - own) * shift - fall), fall

    inputs = (jnp.arange(len(change)), below, stiffness, change)
    return lax.scan(step, 0 * change, inputs)[1]


def _newton_step(below: Array, stiffness: Paths, gradient: Paths) -> tuple[Paths, Points]:
    """The step, by conjugate gradients, and a bound on twice what it can gain.

    In products weighted by the draws' variances, the curvature is symmetric and at least 1.
    """

    def dot(left: Paths, right: Paths) -> Points:
        return ((1 - stiffness) * left * right).sum(0)

    def ratio(top: Points, bottom: Points) -> Points:
        return jnp.where(bottom > 1e-12, top / bottom, 0)

    def iterate(state: tuple) -> tuple:
        step, residual, direction, square, count = state
        falls = _response(below, stiffness, direction)
        image = direction + _imbalance(below, stiffness, falls, 0 * falls)
        length = ratio(square, dot(direction, image))
        residual = residual - length * image
        left = dot(residual, residual)
        following = residual + ratio(left, square) * direction
        return step + length * direction, residual, following, left, count + 1

    def goes_on(state: tuple) -> Array:
        return (state[3] > _TOLERANCE).any() & (state[4] < _MOST_PRODUCTS)

    bound = dot(gradient, gradient)
    start = varying_like((0 * gradient, gradient, gradient, bound, 0), gradient)
    return lax.while_loop(goes_on, iterate, start)[0], bound


def choose_tilt(axes: Axes, log_z: Points) -> Paths:
    def advance(state: tuple) -> tuple:
        tilt, change, height, hope, count = state
        path = walk(axes, tilt + change, None, log_z)
        pulls = -path.log_mass_slopes.shift
        stiffness = jnp.clip(path.log_mass_slopes.scale + pulls**2, 0, 1)  # 1 - a draw's variance
        gradient = _imbalance(axes.below, stiffness, pulls, path.tilt)
        following, bound = _newton_step(axes.below, stiffness, gradient)
        gains = path.log_weight > height
        return (
            jnp.where(gains, path.tilt, tilt),
            jnp.where(gains, following, change / 3),
            jnp.where(gains, path.log_weight, height),
            jnp.where(gains, bound, hope / 3),
            count + 1,
        )

    def goes_on(state: tuple) -> Array:
        return (state[3] > _TOLERANCE).any() & (state[4] < _MOST_STEPS)

    zero = jnp.zeros((len(axes.below), *log_z.shape), log_z.dtype)
    start = varying_like((zero, zero, zero[0] - jnp.inf, zero[0] + 1, 0), axes)
    return lax.while_loop(goes_on, advance, start)[0]
