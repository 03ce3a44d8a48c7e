"""Laws of the mixing variable z, each described through s = log z."""

import abc
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray, Scalar

from qmix.special import gig
from qmix.special.quadrature import QUADRATURE_NODES, Proposal, locate, midpoints, place

Values = Float[Array, "..."]

_SAMPLING_NODES = 16384


def _log_tilt(s: Values, power: Values, chi: Values, psi: Values) -> Values:
    limit = gig.largest_exponent(s)
    z = jnp.exp(jnp.clip(s, -limit, limit))
    return power * s - (chi / z + psi * z) / 2


class AbstractMixing(eqx.Module):
    """The law of z.

    To add a continuous law, give `log_density`, `center` and `spread`. The other members then
    work by quadrature, and may be replaced by closed forms.

    Attributes:
        center: About the mean of log z. It must move by log c when z is multiplied by c.
        spread: About the standard deviation of log z.
    """

    center: eqx.AbstractVar[Scalar]
    spread: eqx.AbstractVar[Scalar]
    is_continuous: ClassVar[bool] = True

    @abc.abstractmethod
    def log_density(self, s: Values) -> Values:
        """The normalised log density of s = log z."""

    @property
    def quadrature_nodes(self) -> int:
        return QUADRATURE_NODES

    @property
    def tail_index(self) -> float | Scalar:
        """E z^k is finite for k below this."""
        return jnp.inf

    def nodes(self, u: Values, proposal: Proposal, quadrature: bool) -> tuple[Values, Values]:
        """Turns uniform u into s, with log weights whose exponentials average to one."""
        s, log_slope = place(u, proposal, quadrature=quadrature)
        return s, self.log_density(s) + log_slope

    def log_tilted_mean(self, power: Values, chi: Values, psi: Values) -> Scalar:
        """log E[z^power exp(-(chi / z + psi z) / 2)], the density of exact data in essence."""
        proposal = Proposal(self.center[None], self.spread[None])
        if self.is_continuous:
            law, tilt, proposal = lax.stop_gradient((self, (power, chi, psi), proposal))
            proposal = locate(lambda s: law.log_density(s) + _log_tilt(s, *tilt), proposal)
        u = midpoints(self.quadrature_nodes, chi)
        s, log_weight = self.nodes(u, proposal, quadrature=True)
        return jax.nn.logsumexp(log_weight + _log_tilt(s, power, chi, psi)) - jnp.log(len(u))

    @final
    def moment(self, power: float | Scalar) -> Scalar:
        """E z^power, or NaN where it is infinite."""
        zero = jnp.zeros_like(self.center)
        exists = power < self.tail_index
        value = self.log_tilted_mean(jnp.where(exists, power, zero), zero, zero)
        return jnp.where(exists, jnp.exp(value), jnp.nan)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, " n"]:
        """Draws of z, by inverting the distribution function on a fine grid."""
        u = midpoints(_SAMPLING_NODES, self.center)[:, 0]
        s, log_weight = self.nodes(u, Proposal(self.center, self.spread), quadrature=True)
        mass = jax.nn.softmax(log_weight)
        # Each tail is summed from its own end, so that float32 resolves both.
        tail_key, side_key = jax.random.split(key)
        tail = (1 - jax.random.uniform(tail_key, (n,), s.dtype)) / 2
        low, high = (
            jnp.interp(tail, jnp.cumsum(mass[::step]) - mass[::step] / 2, s[::step])
            for step in (1, -1)
        )
        return jnp.exp(jnp.where(jax.random.bernoulli(side_key, shape=(n,)), low, high))


@final
class GeneralizedInverseGaussian(AbstractMixing):
    """The density proportional to z^(lam - 1) exp(-(chi / z + psi z) / 2).

    With psi = 0 it is an inverse gamma law, and with chi = 0 a gamma law.
    """

    mode: Scalar
    left: Scalar
    right: Scalar
    log_area: Scalar
    center: Scalar
    spread: Scalar

    def __init__(self, lam: ArrayLike, chi: ArrayLike, psi: ArrayLike):
        dtype = jnp.result_type(lam, chi, psi, float)
        self.mode, self.left, self.right = gig.peak(
            jnp.asarray(lam, dtype), jnp.asarray(chi, dtype), jnp.asarray(psi, dtype)
        )
        self.log_area = gig.log_bump_area(self.left, self.right)
        t, mass = gig.bump_rule(self.left, self.right)
        mass = mass / mass.sum()
        mean = (mass * t).sum()
        self.center = self.mode + mean
        self.spread = jnp.sqrt((mass * (t - mean) ** 2).sum())

    @property
    def tail_index(self) -> float | Scalar:
        return jnp.where(self.right == 0, self.left, jnp.inf)

    def log_density(self, s: Values) -> Values:
        return gig.log_bump(self.left, self.right, s - self.mode) - self.log_area

    def log_tilted_mean(self, power: Values, chi: Values, psi: Values) -> Scalar:
        z = jnp.exp(self.mode)
        t, left, right = gig.peak(
            self.right - self.left + power, 2 * self.left + chi / z, 2 * self.right + psi * z
        )
        s = self.mode + t
        return self.log_density(s) + _log_tilt(s, power, chi, psi) + gig.log_bump_area(left, right)


@final
class InverseGammaTilt(eqx.Module):
    """The tilted mean in closed form, for a GIG law whose psi is 0 and a tilt whose psi is 0."""

    law: GeneralizedInverseGaussian

    def log_tilted_mean(self, power: Values, chi: Values, psi: Values) -> Scalar:
        shape = self.law.left
        scale = shape * jnp.exp(self.law.mode)
        ratio = gammaln(shape - power) - gammaln(shape) + power * jnp.log(scale)
        return ratio - (shape - power) * jnp.log1p(chi / (2 * scale))


@final
class Discrete(AbstractMixing):
    """z takes up to eight `values`, with `probabilities` that sum to one."""

    log_values: Float[Array, " atoms"]
    log_probabilities: Float[Array, " atoms"]
    is_continuous: ClassVar[bool] = False

    def __init__(self, values: ArrayLike | list, probabilities: ArrayLike | list):
        self.log_values = jnp.log(jnp.asarray(values))
        self.log_probabilities = jnp.log(jnp.asarray(probabilities))
        if self.log_values.shape != self.log_probabilities.shape or len(self.log_values) > 8:
            raise ValueError("Give one probability for each value, and at most eight values.")

    @property
    def center(self) -> Scalar:
        return jnp.exp(self.log_probabilities) @ self.log_values

    @property
    def spread(self) -> Scalar:
        return jnp.ones((), self.log_values.dtype)

    @property
    def quadrature_nodes(self) -> int:
        """A power of two, so that lattice points fall evenly on the values."""
        return 1 << (len(self.log_values) - 1).bit_length()

    def log_density(self, s: Values) -> Values:
        raise TypeError("A discrete law has no density.")

    def nodes(self, u: Values, proposal: Proposal, quadrature: bool) -> tuple[Values, Values]:
        slots, atoms = self.quadrature_nodes, len(self.log_values)
        atom = (u * slots).astype(jnp.int32) % atoms
        repeats = ((slots - atom + atoms - 1) // atoms).astype(u.dtype)
        return self.log_values[atom], self.log_probabilities[atom] + jnp.log(slots / repeats)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, " n"]:
        atom = jax.random.categorical(key, self.log_probabilities, shape=(n,))
        return jnp.exp(self.log_values[atom])


@final
class Unit(AbstractMixing):
    """z = 1. It holds no array, so the compiler removes it from the kernels."""

    center: ClassVar[float] = 0.0
    spread: ClassVar[float] = 1.0
    is_continuous: ClassVar[bool] = False

    @property
    def quadrature_nodes(self) -> int:
        return 1

    def log_density(self, s: Values) -> Values:
        raise TypeError("A constant has no density.")

    def nodes(self, u: Values, proposal: Proposal, quadrature: bool) -> tuple[Values, Values]:
        return jnp.zeros_like(u), jnp.zeros_like(u)

    def log_tilted_mean(self, power: Values, chi: Values, psi: Values) -> Scalar:
        return -(chi + psi) / 2

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, " n"]:
        return jnp.ones(n)
