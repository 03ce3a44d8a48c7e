"""The standard normal law on an interval, accurate in far tails and for narrow cells.

JAX's own `erfcx` and `log_ndtr` are wrong in places before JAX 0.12, and slow. Here tail
probabilities are divided by the density at the point of the interval nearest to zero, so
nothing underflows and no probability is floored.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_SQRT_2PI = math.sqrt(2 * math.pi)
_MILLS_KNEE = 3.0

# Minimax rational fits on the half line (numerator, denominator; lowest power first), good to
# float32. XLA keeps a quotient in memory, where it would recompute a polynomial for each use.
_MILLS_RATIO = (
    (1.25331419037, 1.18954850693, 0.529703691638, 0.126431741805, 0.0141891165214),
    (1.0, 1.74700958002, 1.31652841136, 0.543872661761, 0.126432021109, 0.0141891159199),
)
_QUANTILE_SHORTFALL = (
    (3.14110558803, 10.9584427182, 3.77782796064, 0.196405207697, 0.00103889702498),
    (1.0, 6.97113123648, 7.33208637625, 1.43384401882, 0.0494044447686, 0.000171759934984),
)
_RATIONAL_RANGE = 1e6

Values = Float[Array, "..."]


def _is_double(x: Array) -> bool:
    return x.dtype == np.float64


def far(x: Array) -> float:
    """The stand-in for an infinite standardised bound. Its square is finite."""
    return 1e140 if _is_double(x) else 1e15


def _horner(coefficients: Sequence[float], x: Values) -> Values:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def _rational(coefficients: tuple[Sequence[float], Sequence[float]], x: Values) -> Values:
    """A quotient that falls as 1/x, without overflow in its fifth power."""
    inside = x < _RATIONAL_RANGE
    held = jnp.where(inside, x, _RATIONAL_RANGE)
    beyond = jnp.where(inside, 1, x * (1 / _RATIONAL_RANGE))
    return _horner(coefficients[0], held) / (_horner(coefficients[1], held) * beyond)


@functools.cache
def _mills_series() -> list[float]:
    def scaled(t: Any) -> Any:
        x = _MILLS_KNEE * (1 + t) / (1 - t)
        return special.erfcx(x / math.sqrt(2)) * math.sqrt(math.pi / 2) * (x + _MILLS_KNEE)

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, 24)).tolist()


def mills_ratio(x: Values) -> Values:
    """P(y > x) / density(x), for x >= 0."""
    if not _is_double(x):
        return _rational(_MILLS_RATIO, x)
    return _horner(_mills_series(), (x - _MILLS_KNEE) / (x + _MILLS_KNEE)) / (x + _MILLS_KNEE)


def upper_quantile(log_tail: Values) -> Values:
    """The x >= 0 with log P(y > x) = log_tail."""
    size = jnp.sqrt(-log_tail)
    x = math.sqrt(2) * size - _rational(_QUANTILE_SHORTFALL, size)
    if _is_double(x):
        ratio = mills_ratio(x)
        x = x + ratio * (jnp.log(ratio) - x * x / 2 - LOG_SQRT_2PI - log_tail)
    return x


class Slopes(NamedTuple):
    """Derivatives of something as an interval is shifted, scaled about 0, or its top moved."""

    shift: Values
    scale: Values
    upper: Values


class Draw(NamedTuple):
    """A draw from a truncated standard normal, and the log mass of its interval."""

    log_mass: Values
    value: Values
    log_mass_slopes: Slopes
    value_slopes: Slopes


def _select(condition: Array, chosen: Slopes, other: Slopes) -> Slopes:
    return Slopes(*(jnp.where(condition, a, b) for a, b in zip(chosen, other)))


class _WideDraw(NamedTuple):
    mass: Values
    """Over the density at the interval's point closest to zero."""
    value: Values
    log_mass_by_ends: tuple[Values, Values]
    value_by_ends: tuple[Values, Values]


@jax.custom_jvp
def _wide_draw(near: Values, away: Values, width: Values, u: Values, narrow: Array) -> _WideDraw:
    """For an interval that lies mostly above zero. Where it is narrow, this is only finite."""
    above = near > 0
    closest = jnp.where(above, near, 0)
    below = jnp.where(above, 0, near)
    at_near = jnp.exp(-below * below / 2)
    at_away = jnp.exp(-jnp.where(above, width, away) * (away + closest) / 2)
    near_tail = at_near * mills_ratio(jnp.where(above, near, -near))
    away_tail = at_away * mills_ratio(away)
    mass = jnp.where(above, near_tail, _SQRT_2PI - near_tail) - away_tail
    mass = jnp.where(narrow, 1, mass)

    upper_tail = away_tail + (1 - u) * mass
    lower_tail = near_tail + u * mass
    positive = above | (upper_tail < lower_tail) | narrow
    tail = jnp.where(narrow, 1, jnp.where(positive, upper_tail, lower_tail))
    size = upper_quantile(jnp.log(tail) - closest * closest / 2 - LOG_SQRT_2PI)
    inverse_mass, inverse_density = 1 / mass, mills_ratio(size) / tail
    return _WideDraw(
        mass,
        jnp.where(positive, size, -size),
        (-at_near * inverse_mass, at_away * inverse_mass),
        ((1 - u) * at_near * inverse_density, u * at_away * inverse_density),
    )


@_wide_draw.defjvp
def _wide_draw_jvp(primals: tuple, tangents: tuple) -> tuple[_WideDraw, _WideDraw]:
    """Each slope is a ratio of densities. Autodiff of their approximations is far slower."""
    draw, ends, moves = _wide_draw(*primals), primals[:2], tangents[:2]
    log_mass, value = (near * moves[0] + away * moves[1] for near, away in draw[2:])

    def changes(slopes: tuple[Values, Values], shared: Values) -> Any:
        return tuple(s * shared - (s * end) * move for s, end, move in zip(slopes, ends, moves))

    return draw, _WideDraw(
        draw.mass * (log_mass + jnp.maximum(ends[0], 0) * moves[0]),
        value,
        changes(draw.log_mass_by_ends, -log_mass),
        changes(draw.value_by_ends, draw.value * value),
    )


def truncated_draw(lower: Values, upper: Values, width: Values, exact: Array, u: Values) -> Draw:
    """Draws the u-quantile of a standard normal on [lower, upper), with derivatives.

    Args:
        lower, upper: Bounds within `far` of zero.
        width: `upper - lower`, known more exactly than that difference.
        exact: Where the interval is a point. There the mass is the density times `width`.
        u: Strictly between 0 and 1.
    """
    middle = (lower + upper) / 2
    limit = 1e-3 if _is_double(lower) else 0.1
    narrow = exact | (width * jnp.maximum(jnp.abs(middle), 1) < limit)

    # Reflect so that the interval (near, away) lies mostly above zero.
    flip = middle < 0
    sign = jnp.where(flip, -1, 1).astype(lower.dtype)
    near = jnp.where(flip, -upper, lower)
    away = jnp.where(flip, -lower, upper)
    share = jnp.where(flip, 1 - u, u)
    closest = jnp.where(near > 0, near, 0)
    wide = _wide_draw(near, away, width, share, narrow)
    mass, value = wide.mass, sign * wide.value

    def slopes(by_near: Values, by_away: Values) -> Slopes:
        return Slopes(
            sign * (by_near + by_away),
            near * by_near + away * by_away,
            jnp.where(flip, -by_near, by_away),
        )

    log_mass_slopes = slopes(*wide.log_mass_by_ends)
    value_slopes = slopes(*(sign * slope for slope in wide.value_by_ends))

    # A narrow cell takes series in its width, since a difference of tails would cancel.
    w = jnp.where(narrow & ~exact, width, 0)
    wc = w * middle
    bend = u * (1 - u) * w / 2
    narrow_value = middle + w * (u - 0.5) - bend * wc
    narrow_log_mass_slopes = Slopes(
        wc * w / 12 - middle,
        1 - middle * middle + wc * wc / 6 - w * w / 12,
        jnp.where(exact, 0, 1 / width - middle / 2 + (wc * middle - w + wc * w / 2) / 12),
    )
    narrow_value_slopes = Slopes(1 - bend * w, narrow_value - 2 * bend * wc, u - 2 * bend * middle)

    rest = jnp.where(narrow, (wc * wc - w * w) / 24 - middle * middle / 2, -closest * closest / 2)
    return Draw(
        jnp.log(jnp.where(narrow, width, mass)) + rest - LOG_SQRT_2PI,
        jnp.where(narrow, narrow_value, value),
        _select(narrow, narrow_log_mass_slopes, log_mass_slopes),
        _select(narrow, narrow_value_slopes, value_slopes),
    )


def truncated_moments(
    lower: Values, upper: Values, width: Values, exact: Array
) -> tuple[Values, Values]:
    """The mean and variance of a standard normal on an interval given as to `truncated_draw`.

    Closed forms cancel in a far tail, so this is Gauss-Legendre quadrature, measured from the
    mode, over the part of the interval that holds the mass.
    """
    nodes, weights = (jnp.asarray(a, lower.dtype) for a in np.polynomial.legendre.leggauss(48))
    mode = jnp.clip(0, lower, upper)
    reach = 80 / (jnp.abs(mode) + jnp.sqrt(mode * mode + 80))  # the density falls by exp(-40)
    width = jnp.where(exact, 0, width)
    start = jnp.maximum(jnp.where(upper <= 0, -width, lower - mode), -reach)
    end = jnp.minimum(jnp.where(lower >= 0, width, upper - mode), reach)
    offset = start[..., None] + (end - start)[..., None] * (1 + nodes) / 2
    mass = weights * jnp.exp(-offset * (mode[..., None] + offset / 2))
    mass = mass / mass.sum(-1, keepdims=True)
    mean = (mass * offset).sum(-1)
    return mode + mean, (mass * (offset - mean[..., None]) ** 2).sum(-1)
