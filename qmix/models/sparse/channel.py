"""The noise between A x and the cells: its coordinates, its score, and a step that improves it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from qmix.ecm.constraints import rescale_mixing
from qmix.ecm.shapes import ShapeChart
from qmix.families.base import AbstractFamily
from qmix.families.parameters import values_of, with_values
from qmix.models.noise import Expectation, Noise, expect, make_noise, normal_cell
from qmix.special.arrays import Numbers

GAIN, LOC, SCATTER, SKEW = range(4)
"""The coordinates: the log of a factor on A x, loc, log scatter and skew / sqrt(scatter).
Those of the shape follow."""

_LONGEST_STEP = 1.0
_LEAST_RIDGE = 0.01
_TRIALS = 6


class Channel(NamedTuple):
    """The cells and the noise, in a unit that makes them of order one.

    Attributes:
        template: Holds the shape parameters that have no coordinate.
        free: Which coordinates are learned.
    """

    lower: Numbers
    upper: Numbers
    weights: Numbers
    template: AbstractFamily
    free: Numbers


@dataclasses.dataclass(frozen=True)
class NoiseChart:
    shapes: ShapeChart

    @property
    def box(self) -> Float[np.ndarray, "2 coordinates"]:
        limits = [[-np.inf, -np.inf, -np.inf, -30], [np.inf, np.inf, 30, 30]]
        return np.hstack([limits, self.shapes.box])

    def model(self, point: Array, template: AbstractFamily) -> AbstractFamily:
        values = self.shapes.decode(point[SKEW + 1 :], template, 0.0) | {
            "loc": point[LOC, None],
            "scatter": jnp.exp(point[SCATTER, None, None]),
            "skew": point[SKEW, None] * jnp.exp(point[SCATTER] / 2),
        }
        return with_values(template, values)


@functools.partial(jax.jit, static_argnums=0)
def noise_at(chart: NoiseChart, point: Array, template: AbstractFamily) -> AbstractFamily:
    """The family, with E z = 1 where the scale of z is redundant."""
    model = chart.model(point, template)
    if not chart.shapes.anchor:
        return model
    factor = 1 / model.mixing().moment(1)
    return with_values(model, rescale_mixing(values_of(model), chart.shapes.shapes, factor))


class Reading(NamedTuple):
    """The noise at a point, and what the cells then say.

    Attributes:
        cells: An `Expectation`, of NumPy arrays on the host.
        objective: The log-likelihood, less the penalty.
        score, information: In the coordinates that can move; zero in the others.
        ridge: The damping of the next step.
    """

    point: Numbers
    cells: Any
    objective: Numbers
    score: Numbers
    information: Numbers
    ridge: Numbers

    @property
    def error(self) -> Numbers:
        """The largest score, in standard errors."""
        return (abs(self.score) / (self.information.diagonal() + 1) ** 0.5).max()


def _row_scores(
    noise: Noise, slopes: Noise, channel: Channel, m: Array, variance: Array, total: Expectation
) -> Float[Array, "coordinates rows"]:
    """By Fisher's identity: each node's score, weighted by its posterior probability."""

    def add(scores: Array, pair: tuple[Noise, Noise]) -> tuple[Array, None]:
        node, by = pair
        cell = total
        if len(noise.mean) > 1:
            cell = normal_cell(
                channel.lower, channel.upper, m + node.mean, node.variance + variance
            )
        share = jnp.exp(cell.log_mass + node.log_weight - total.log_mass)
        by_variance = (share * cell.slope * cell.slope - share * cell.curvature) / 2
        terms = zip(by, (share * cell.slope, by_variance, share))
        return scores + sum(slope[:, None] * term for slope, term in terms), None

    zeros = jnp.zeros((len(channel.free), len(m)), m.dtype)
    return lax.scan(add, zeros, (noise, slopes))[0]


@functools.partial(jax.jit, static_argnums=0)
def improve_noise(
    chart: NoiseChart,
    channel: Channel,
    point: Array,
    ridge: Array,
    m: Array,
    variance: Array,
    least_scatter: Array,
    penalty: Array,
) -> Reading:
    """One damped scoring step that does not lower the objective.

    Args:
        m, variance: The mean and variance of each row of A x.
        penalty: The L1 penalty of x, which grows with the gain.
    """
    low, high = jnp.asarray(chart.box, m.dtype)
    low = low.at[SCATTER].set(jnp.log(least_scatter))
    weights = channel.weights

    def noise_of(point: Array) -> tuple[Noise, Noise]:
        noise = make_noise(chart.model(point, channel.template))
        return noise, noise

    def read(point: Array, ridge: Array) -> Reading:
        gain = jnp.exp(point[GAIN])
        slopes, noise = jax.jacfwd(noise_of, has_aux=True)(point)
        cells = expect(noise, channel.lower, channel.upper, gain * m, variance)
        rows = _row_scores(noise, slopes, channel, gain * m, variance, cells)
        rows = rows.at[GAIN].set(cells.slope * gain * m)
        score = (rows @ weights).at[GAIN].add(-gain * penalty)
        # The outer product understates the curvature of a location while the noise is too wide.
        shift = jnp.stack([gain * m, jnp.ones_like(m)])
        excess = weights * jnp.maximum(cells.curvature, 0)
        excess *= jnp.clip(1 - weights @ cells.slope**2 / (excess.sum() + 1e-30), 0, 1)
        information = ((rows * weights) @ rows.T).at[:2, :2].add((shift * excess) @ shift.T)
        blocked = jnp.where(score > 0, point >= high, point <= low)
        moving = channel.free & ~blocked
        return Reading(
            point,
            cells,
            cells.log_mass @ weights - gain * penalty,
            jnp.where(moving, score, 0),
            jnp.where(moving & moving[:, None], information, 0),
            ridge,
        )

    def attempt(state: tuple[Reading, Array, Array]) -> tuple[Reading, Array, Array]:
        best, trial, _ = state
        precision = 1 / (jnp.exp(point[SCATTER]) + variance.mean())
        damping = jnp.ones_like(point).at[: LOC + 1].set(precision) * best.ridge
        damping += 1e-5 * jnp.diagonal(best.information)
        step = jnp.linalg.solve(best.information + jnp.diag(damping), best.score)
        step /= jnp.maximum(jnp.abs(step.at[LOC].set(0)).max() / _LONGEST_STEP, 1)
        moved = jnp.where(channel.free, jnp.clip(best.point + step, low, high), best.point)
        new = read(moved, jnp.where(trial == 0, ridge, jnp.maximum(best.ridge / 3, _LEAST_RIDGE)))
        # A step that gains under a quarter of its promise has crossed the valley.
        promise = best.score @ (moved - best.point) / 8
        rounding = 4 * jnp.finfo(m.dtype).eps * jnp.abs(best.objective)
        is_better = (trial == 0) | (new.objective >= best.objective + promise - rounding)
        stiffer = best._replace(ridge=jnp.minimum(best.ridge * 8, 100 * weights.sum()))
        kept = jax.tree.map(lambda a, b: jnp.where(is_better, a, b), new, stiffer)
        return kept, trial + 1, (is_better & (trial > 0)) | ~channel.free.any()

    # The first trial takes no step, so that the E-step is compiled once.
    nothing, square = jnp.zeros_like(point), jnp.zeros((len(point),) * 2, m.dtype)
    blank = Reading(point, Expectation(*[m] * 5), m[0], nothing, square, ridge)
    state = (blank, jnp.array(0), jnp.array(False))
    return lax.while_loop(lambda state: ~state[2] & (state[1] <= _TRIALS), attempt, state)[0]
