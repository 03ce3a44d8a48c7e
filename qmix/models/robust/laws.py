"""The exponential-power law, and mixtures of it."""

import math
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from qmix.integrate.rows import as_key
from qmix.special.arrays import Numbers, as_array, is_traced, namespace


def _special(*values: Numbers) -> Any:
    return scipy.special if namespace(*values) is np else jax.scipy.special


def _positive(name: str, value: ArrayLike | None) -> Numbers:
    array = as_array(value)
    if not is_traced(array) and not np.all(np.isfinite(array) & np.greater(array, 0)):
        raise ValueError(f"{name} must be positive and finite, not {value}.")
    return array


@final
class ExponentialPower(eqx.Module):
    """The density proportional to exp(-|x / sigma|^p / p) = exp(-|x / tau|^p) = exp(-eta |x|^p).

    Give p and one of `sigma`, `tau` and `eta`; all three can be read back. p = 2 is the normal law
    with standard deviation sigma, and p = 1 is Laplace's with scale sigma. Arrays broadcast.
    """

    p: Numbers
    sigma: Numbers

    def __init__(
        self,
        p: ArrayLike,
        sigma: ArrayLike | None = None,
        *,
        tau: ArrayLike | None = None,
        eta: ArrayLike | None = None,
    ):
        if sum(value is not None for value in (sigma, tau, eta)) != 1:
            raise ValueError("Give exactly one of sigma, tau and eta.")
        self.p = _positive("p", p)
        if tau is not None:
            sigma = _positive("tau", tau) / self.p ** (1 / self.p)
        if eta is not None:
            sigma = (self.p * _positive("eta", eta)) ** (-1 / self.p)
        self.sigma = _positive("sigma", sigma)

    @property
    def _log_tau(self) -> Numbers:
        xp = namespace(self)
        return xp.log(self.sigma) + xp.log(self.p) / self.p

    @property
    def tau(self) -> Numbers:
        return self.sigma * self.p ** (1 / self.p)

    @property
    def eta(self) -> Numbers:
        return self.sigma**-self.p / self.p

    @property
    def std(self) -> Numbers:
        log_gamma = _special(self).gammaln
        log_ratio = log_gamma(3 / self.p) - log_gamma(1 / self.p)
        return namespace(self).exp(self._log_tau + log_ratio / 2)

    @property
    def variance(self) -> Numbers:
        return self.std**2

    @property
    def log_peak(self) -> Numbers:
        """The log density at 0."""
        return -math.log(2) - self._log_tau - _special(self).gammaln(1 + 1 / self.p)

    def _exponent(self, x: ArrayLike) -> Numbers:
        with np.errstate(over="ignore"):
            return abs(as_array(x) / self.sigma) ** self.p / self.p

    def log_prob(self, x: ArrayLike) -> Numbers:
        return self.log_peak - self._exponent(x)

    def tail(self, x: ArrayLike) -> Numbers:
        """The probability of a value larger in size than x."""
        return _special(self, x).gammaincc(1 / self.p, self._exponent(x))

    def sample(self, key: PRNGKeyArray | int, n: int) -> Float[Array, "n ..."]:
        """Exact draws: +-tau G^(1/p), with G from the gamma law of shape 1/p."""
        size_key, sign_key = jax.random.split(as_key(key))
        shape = (n, *np.broadcast_shapes(self.p.shape, self.sigma.shape))
        dtype = jnp.result_type(self.p, self.sigma)
        # In logs, since G underflows for a large p and its power overflows for a small one.
        log_gamma = jax.random.loggamma(size_key, 1 / self.p, shape, dtype)
        sizes = jnp.exp(self._log_tau + log_gamma / self.p)
        return jax.random.rademacher(sign_key, shape, dtype) * sizes


@final
class NoiseMixture(eqx.Module):
    """A mixture of exponential-power laws. The fields of `components` have an entry for each."""

    weights: Float[Numbers, " components"]
    components: ExponentialPower

    def _log_joint(self, x: ArrayLike) -> Numbers:
        log_weights = namespace(self).log(self.weights)
        return log_weights + self.components.log_prob(as_array(x)[..., None])

    def log_prob(self, x: ArrayLike) -> Numbers:
        return _special(self, x).logsumexp(self._log_joint(x), axis=-1)

    def responsibilities(self, x: ArrayLike) -> Float[Numbers, "... components"]:
        """The probability that each component gave each value."""
        return _special(self, x).softmax(self._log_joint(x), axis=-1)

    def sample(self, key: PRNGKeyArray | int, n: int) -> Float[Array, " n"]:
        choice_key, draw_key = jax.random.split(as_key(key))
        chosen = jax.random.choice(choice_key, len(self.weights), (n,), p=self.weights)
        return self.components.sample(draw_key, n)[jnp.arange(n), chosen]
