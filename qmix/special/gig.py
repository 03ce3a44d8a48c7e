"""The generalized inverse Gaussian integral, by the trapezoid rule in s = log z.

About its peak, exp(lam s - (chi exp(-s) + psi exp(s)) / 2) is a constant times

    exp(-left excess(-t) - right excess(t)),    excess(t) = exp(t) - 1 - t.

This form has no cancellation when lam is huge, and covers the gamma function (one side is 0) and
the Bessel function K. Derivatives of any order, in lam too, come from differentiating the sum.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

Values = Float[Array, "..."]


def largest_exponent(x: Array) -> float:
    """How far from 0 log z may go, with room left to multiply by z."""
    return 600.0 if x.dtype == np.float64 else 60.0


def _excess(t: Values) -> Values:
    limit = largest_exponent(t)
    small = jnp.abs(t) < 0.05
    x = jnp.where(small, t, 0)
    series = x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x / 5040)))))
    return jnp.where(small, series, jnp.exp(jnp.where(t < limit, t, limit)) - 1 - t)


def log_bump(left: Values, right: Values, t: Values) -> Values:
    """The log of the integrand at a distance t from its peak, relative to the peak."""
    return -left * _excess(-t) - right * _excess(t)


def peak(lam: Values, chi: Values, psi: Values) -> tuple[Values, Values, Values]:
    """Where the integrand peaks in s, and its `left` and `right` there."""
    falls = lam < 0
    large = (jnp.sqrt(lam * lam + chi * psi) + jnp.where(falls, -lam, lam)) / 2
    small = chi * psi / (4 * large)
    distance = jnp.log(jnp.where(falls, chi, psi) / (2 * large))
    return (
        jnp.where(falls, distance, -distance),
        jnp.where(falls, large, small),
        jnp.where(falls, small, large),
    )


def bump_rule(left: Values, right: Values) -> tuple[Values, Values]:
    """Nodes t along a new last axis, and the integrand times the node spacing."""
    double = left.dtype == np.float64
    depth, count = (32.0, 128) if double else (18.0, 64)

    def reach(steep: Values, gentle: Values) -> Values:
        fast, slow = depth / steep, depth / gentle  # infinite for a side that is 0
        return jnp.minimum(jnp.log1p(fast + jnp.sqrt(2 * fast)), slow + jnp.sqrt(2 * slow))

    held_left, held_right = lax.stop_gradient((left[..., None], right[..., None]))
    start, end = -reach(held_left, held_right), reach(held_right, held_left)
    spacing = (end - start) / (count - 1)
    t = start + spacing * jnp.arange(count, dtype=left.dtype)
    return t, spacing * jnp.exp(log_bump(left[..., None], right[..., None], t))


def log_bump_area(left: Values, right: Values) -> Values:
    """The log of the integral of exp(`log_bump`)."""
    total = left + right
    # A gamma function of small argument has a tail too long for the rule.
    long_tail = (jnp.minimum(left, right) == 0) & (total < 2)
    closed = total + gammaln(total) - total * jnp.log(total)
    return jnp.where(long_tail, closed, jnp.log(bump_rule(left, right)[1].sum(-1)))


def log_bessel_k(order: Values, x: Values) -> Values:
    """The log of the modified Bessel function of the second kind."""
    mode, left, right = peak(order, x, x)
    return order * mode - left - right + log_bump_area(left, right) - jnp.log(2)
