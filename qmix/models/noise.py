"""The E-step for scalar observations x = m + noise, each seen as a cell.

The noise is a family of one dimension. One rule in log z serves all observations, which makes it
a short mixture of normals: exact for a Gaussian or a discrete law.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from qmix.families.base import AbstractFamily
from qmix.special.gig import largest_exponent
from qmix.special.normal import far, truncated_draw
from qmix.special.quadrature import Proposal, midpoints

Values = Float[Array, "..."]

NODES = 32
_REACH = 0.55
"""The share of `fit`'s rule that is covered: 13 standard deviations of log z."""


class Noise(NamedTuple):
    """A mixture of normals."""

    mean: Float[Array, " nodes"]
    variance: Float[Array, " nodes"]
    log_weight: Float[Array, " nodes"]


class Expectation(NamedTuple):
    """What each cell says about its m.

    Attributes:
        log_mass: The log probability of the cell; a log density where it is a point.
        slope: Its derivative in m.
        curvature: Minus its second derivative in m. Heavy tails can make it negative.
        precision: The weight w in the surrogate w (m - e)^2 / 2, which is E[1/z] / scatter.
        by_upper: The derivative of `log_mass` in the upper bound; 0 for a point.
    """

    log_mass: Values
    slope: Values
    curvature: Values
    precision: Values
    by_upper: Values

    def target(self, m: Values) -> Values:
        """The e of the surrogate."""
        return m + self.slope / self.precision


def make_noise(model: AbstractFamily, nodes: int = NODES) -> Noise:
    """The law of a one-dimensional family, `loc` included. Differentiable in its fields."""
    scatter = jnp.asarray(model.scatter).reshape(())
    mixing = model.mixing()
    if mixing.is_continuous:
        u = 0.5 + _REACH * (midpoints(nodes, scatter)[:, 0] - 0.5)
    else:
        u = midpoints(mixing.quadrature_nodes, scatter)[:, 0]
    s, log_weight = mixing.nodes(u, Proposal(mixing.center, mixing.spread), quadrature=True)
    limit = largest_exponent(scatter) / 3
    z = jnp.exp(jnp.clip(s, -limit, limit)).astype(scatter.dtype)
    mean = jnp.asarray(model.loc, z.dtype) + z * jnp.asarray(getattr(model, "skew", 0), z.dtype)
    return Noise(mean, z * scatter, jax.nn.log_softmax(log_weight).astype(z.dtype))


def normal_cell(lower: Values, upper: Values, m: Values, variance: Values) -> Expectation:
    """The closed form for x ~ N(m, variance). Arguments as for `expect`."""
    inverse = lax.rsqrt(variance)
    edge = far(inverse)

    def scaled(bound: Values, origin: Values | float) -> Values:
        is_open = jnp.isinf(bound)  # kept out of the product, whose gradient would be NaN
        finite = (jnp.where(is_open, 0, bound) - origin) * inverse
        return jnp.clip(jnp.where(is_open, bound, finite), -edge, edge)

    exact = lower == upper
    width = scaled(jnp.where(exact, 1, upper - lower), 0.0)
    low, high = scaled(lower, m), scaled(upper, m)
    draw = truncated_draw(low, high, width, exact, jnp.full_like(low, 0.5))
    shift, scale, top = draw.log_mass_slopes
    # One less the variance in the cell. Far out that cancels, and is nearly 1.
    remote = jnp.abs(shift) > jnp.finfo(shift.dtype).eps ** -0.2
    stiffness = jnp.where(remote, 1, jnp.clip(scale + shift * shift, 0, 1))
    precision = jnp.broadcast_to(inverse * inverse, shift.shape)
    return Expectation(
        draw.log_mass, -shift * inverse, stiffness * precision, precision, top * inverse
    )


def expect(
    noise: Noise, lower: Values, upper: Values, m: Values, variance: ArrayLike = 0.0
) -> Expectation:
    """The E-step. Its arguments broadcast, and it works under `jit`, `vmap` and `grad`.

    Args:
        noise: From `make_noise`. Its dtype should be that of m.
        lower, upper: The cells. Bounds may be infinite, and are equal for an exact value.
        m: The linear predictor.
        variance: The variance of m, if that is itself normal. It is added to the noise.
    """

    def given(node: Noise) -> Expectation:
        cell = normal_cell(lower, upper, m + node.mean, node.variance + variance)
        return cell._replace(log_mass=cell.log_mass + node.log_weight)

    if len(noise.mean) == 1:
        return given(jax.tree.map(jnp.squeeze, noise))

    def join(old: Expectation, node: Noise) -> tuple[Expectation, None]:
        new = given(node)
        log_mass = jnp.logaddexp(old.log_mass, new.log_mass)
        share = jax.nn.sigmoid(new.log_mass - old.log_mass)
        rest = jax.nn.sigmoid(old.log_mass - new.log_mass)
        mixed = Expectation(*(rest * a + share * b for a, b in zip(old, new)))
        gap = new.slope - old.slope
        curvature = mixed.curvature - (rest * gap) * (share * gap)
        return mixed._replace(log_mass=log_mass, curvature=curvature), None

    shape = jnp.broadcast_shapes(*(jnp.shape(a) for a in (lower, upper, m, variance)))
    zero = jnp.zeros(shape, jnp.result_type(noise.mean, lower, upper, m, variance))
    nothing = Expectation(zero + jnp.finfo(zero.dtype).min / 2, zero, zero, zero, zero)
    return lax.scan(join, nothing, noise)[0]
