"""Rules for integrals over s = log z, placed where the integrand has its mass."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from qmix.special.arrays import varying_like

Values = Float[Array, "..."]

QUADRATURE_NODES = 160
_SCALE = 0.8
_STRETCH = 0.3
_QUADRATURE_SPAN = 28.0


class Proposal(NamedTuple):
    """About the mean and the standard deviation of an integrand."""

    center: Values
    spread: Values


def midpoints(count: int, like: Array) -> Float[Array, "count 1"]:
    return (jnp.arange(count, dtype=like.dtype)[:, None] + 0.5) / count


def place(u: Values, proposal: Proposal, *, quadrature: bool) -> tuple[Values, Values]:
    """Maps u in (0, 1) to s, and gives log(ds/du).

    For random u the law of s is a logistic one with stretched tails, so that importance weights
    stay bounded. With `quadrature`, evenly spaced u give a trapezoid rule that reaches 90
    standard deviations and converges geometrically.
    """
    if quadrature:
        x, slope = _QUADRATURE_SPAN * (u - 0.5), _QUADRATURE_SPAN
    else:
        x, slope = jnp.log(u / (1 - u)), 1 / (u * (1 - u))
    growth = jnp.exp(_STRETCH * x)
    scale = _SCALE * proposal.spread / 2
    s = proposal.center + scale / _STRETCH * (growth - 1 / growth)
    return s, jnp.log(scale * slope * (growth + 1 / growth))


def standard_score(u: Values) -> Values:
    """About how many standard deviations from its centre `place` puts a random u."""
    return _SCALE * jnp.log(u / (1 - u))


def locate(log_integrand: Callable[[Values], Values], start: Proposal) -> Proposal:
    """Finds the mass of one integrand a row, by matching moments on eight nodes until it stays."""
    u = midpoints(8, start.center)

    def refine(state: tuple[Proposal, Array, int]) -> tuple[Proposal, Array, int]:
        old, moving, rounds = state
        s, log_slope = place(u, Proposal(old.center, 1.1 * old.spread), quadrature=False)
        share = jax.nn.softmax(log_integrand(s) + log_slope, axis=0)
        center = (share * s).sum(0)
        move = jnp.abs(center - old.center)
        spread = jnp.sqrt((share * (s - center) ** 2).sum(0))
        spread = jnp.maximum(spread, jnp.maximum(0.35 * old.spread, 0.4 * move))
        moving &= jnp.isfinite(spread)
        new = Proposal(jnp.where(moving, center, old.center), jnp.where(moving, spread, old.spread))
        return new, moving & ((move > 0.8 * old.spread) | (spread < 0.5 * old.spread)), rounds + 1

    state = (start, varying_like(jnp.ones(start.center.shape, bool), start), 0)
    return lax.while_loop(lambda state: state[1].any() & (state[2] < 24), refine, state)[0]
