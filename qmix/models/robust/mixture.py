"""Penalised EM for the noise, on a weighted sample of energies."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from qmix.models.robust.laws import ExponentialPower, NoiseMixture
from qmix.special.arrays import Numbers, namespace

DELETED = -1e4
"""The log weight of a deleted component. It is finite so that it can be extrapolated."""
_PARAMETERS = 2
_EPSILON = 1e-6


class Mixture(NamedTuple):
    log_weights: Float[Numbers, " components"]
    log_eta: Float[Numbers, " components"]

    @property
    def is_live(self) -> Bool[Numbers, " components"]:
        return self.log_weights > DELETED / 2


class Sample(NamedTuple):
    shapes: Float[Array, " components"]
    powers: Float[Array, "components nodes"]
    """energy^(p / 2)."""
    masses: Float[Array, " nodes"]


def _log_joint(mixture: Mixture, sample: Sample) -> Float[Array, "components nodes"]:
    eta = jnp.exp(mixture.log_eta)
    log_peak = mixture.log_weights + ExponentialPower(sample.shapes, eta=eta).log_peak
    return jnp.where(mixture.is_live, log_peak, -jnp.inf)[:, None] - eta[:, None] * sample.powers


def log_densities(mixture: Mixture, sample: Sample) -> Float[Array, " nodes"]:
    return jax.nn.logsumexp(_log_joint(mixture, sample), axis=0)


def penalty_per_entry(mixture: Mixture, penalty: Numbers) -> Numbers:
    xp = namespace(mixture)
    return penalty * _PARAMETERS * xp.log1p(xp.exp(mixture.log_weights) / _EPSILON).sum()


def update(mixture: Mixture, sample: Sample, penalty: Numbers) -> Mixture:
    """An EM step, after deleting one by one the components too small to pay their penalty."""
    charge = penalty * _PARAMETERS * sample.masses.sum()

    def shares_of(mixture: Mixture) -> Array:
        return jax.nn.softmax(_log_joint(mixture, sample), axis=0) * sample.masses

    def sizes_of(mixture: Mixture, shares: Array) -> Array:
        return jnp.where(mixture.is_live, shares.sum(1), jnp.inf)

    def has_weak(state: tuple[Mixture, Array]) -> Array:
        return (state[0].is_live.sum() > 1) & (sizes_of(*state).min() <= charge + _EPSILON)

    def delete(state: tuple[Mixture, Array]) -> tuple[Mixture, Array]:
        log_weights = state[0].log_weights.at[sizes_of(*state).argmin()].set(DELETED)
        mixture = state[0]._replace(log_weights=log_weights)
        return mixture, shares_of(mixture)

    mixture, shares = lax.while_loop(has_weak, delete, (mixture, shares_of(mixture)))
    sizes, is_live = shares.sum(1), mixture.is_live
    excess = jnp.where(is_live, jnp.maximum(sizes - charge, _EPSILON), 0)
    eta = sizes / (sample.shapes * (shares * sample.powers).sum(1))
    return Mixture(
        jnp.where(is_live, jnp.log(excess / excess.sum()), DELETED),
        jnp.where(is_live, jnp.log(eta), mixture.log_eta),
    )


def merge_twins(mixture: Mixture, shapes: np.ndarray) -> Mixture | None:
    """Joins two components of one shape whose widths are within 5%, if there are such."""
    for i, j in itertools.combinations(np.flatnonzero(mixture.is_live), 2):
        log_ratio = (mixture.log_eta[i] - mixture.log_eta[j]) / shapes[i]
        if shapes[i] == shapes[j] and abs(log_ratio) < 0.05:
            log_weights = mixture.log_weights.copy()
            log_weights[[i, j]] = np.logaddexp(*log_weights[[i, j]]), DELETED
            return mixture._replace(log_weights=log_weights)
    return None


def as_law(mixture: Mixture, shapes: Numbers, scale: float = 1.0) -> NoiseMixture:
    """The components that are left, the narrowest first."""
    log_weights, log_eta, shapes = (
        np.asarray(part)[mixture.is_live] for part in (*mixture, shapes)
    )
    laws = ExponentialPower(shapes, eta=np.exp(log_eta))
    order = np.argsort(laws.std)
    components = ExponentialPower(shapes[order], scale * laws.sigma[order])
    return NoiseMixture(np.exp(log_weights[order]), components)
