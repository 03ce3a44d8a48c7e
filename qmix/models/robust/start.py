"""The start: a clipped SVD, refined by least absolute deviations."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Scalar

from qmix.models.options import compiled
from qmix.models.robust.energies import energies
from qmix.models.robust.mixture import Mixture
from qmix.models.robust.step import sweep
from qmix.models.sweep import Factors
from qmix.special.arrays import Numbers

_SWEEPS = 30
_FINEST = 1e-4


def typical_size(values: np.ndarray) -> float:
    """The median size of the values that are not zero."""
    sizes = np.abs(values[values != 0])
    return float(np.median(sizes, overwrite_input=True)) if len(sizes) else 0.0


def unevenness(values: np.ndarray, is_seen: np.ndarray) -> float:
    """How far rows and columns that are large throughout exceed the typical size of 1.

    The ridge is divided by it, or they would be cheaper as outliers than as signal.
    """
    sizes, ratio = np.where(is_seen, np.abs(values), np.inf), 0.5
    for lines, counts in ((sizes, is_seen.sum(1)), (sizes.T, is_seen.sum(0))):
        medians = np.sort(lines)[np.arange(len(lines)), (counts - 1) // 2][counts >= 5]
        ratio *= max(np.sqrt(np.mean(medians**2)), 1) if len(medians) else 1
    return float(np.clip(ratio, 1, 1e4))


def singular_form(left: Numbers, right: Numbers) -> tuple[np.ndarray, ...]:
    """The thin SVD of left @ right.T, with the vectors of both sides as columns."""
    (left_basis, left_core), (right_basis, right_core) = np.linalg.qr(left), np.linalg.qr(right)
    u, values, vt = np.linalg.svd(left_core @ right_core.T)
    return left_basis @ u, values, right_basis @ vt.T


def _leading_factors(matrix: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """By subspace iteration, whose cost grows only with the number of entries."""
    right = np.random.default_rng(0).normal(size=(matrix.shape[1], min(rank + 16, *matrix.shape)))
    for _ in range(3):
        right = np.linalg.qr(matrix.T @ np.linalg.qr(matrix @ right).Q).Q
    u, values, v = singular_form(matrix @ right, right)
    return (u * np.sqrt(values))[:, :rank], (v * np.sqrt(values))[:, :rank]


@compiled
def _least_deviations(
    values: Array, is_seen: Array, left: Array, right: Array, scale: Scalar
) -> tuple[Factors, Factors]:
    ridge = 0.5 * jnp.sqrt(is_seen.sum() / min(values.shape))

    def step(count: int, sides: tuple[Factors, Factors]) -> tuple[Factors, Factors]:
        softness = scale * jnp.maximum(0.1, 0.8**count)
        weights = is_seen / jnp.sqrt(energies(values, *sides) + softness**2)
        return sweep(values, weights, sides[1], ridge)[:2]

    return lax.fori_loop(0, _SWEEPS, step, (Factors(left), Factors(right)))


def start_factors(
    values: np.ndarray, is_seen: np.ndarray, rank: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Factors for values of typical size 1, and the finest scale at which they were sought.

    The ridge wipes out factors far below the scale, such as all but the first when the values
    have a large offset. Those are sought again in the residuals, at the residuals' scale.
    """
    kept = [np.zeros((size, 0)) for size in values.shape]
    residuals, scale = values, 1.0
    while True:
        clipped = np.clip(residuals, -3 * scale, 3 * scale) / is_seen.mean()
        found = _leading_factors(clipped, rank - kept[0].shape[1])
        sides = _least_deviations(values, is_seen, *map(np.hstack, zip(kept, found)), scale)
        left, right = (np.asarray(side.mean) for side in sides)
        u, sizes, v = singular_form(left, right)
        is_strong = sizes > 0.1 * scale * np.sqrt(max(values.shape))
        if is_strong.all():
            return left, right, scale
        residuals = np.where(is_seen, values - left @ right.T, 0)
        finer = max(typical_size(residuals), _FINEST)
        if finer > scale / 3:
            return left, right, scale
        kept, scale = [(side * np.sqrt(sizes))[:, is_strong] for side in (u, v)], finer


def start_mixture(energy: np.ndarray, shapes: np.ndarray) -> Mixture:
    """Equal weights, and widths from the median to the 95th percentile of the residuals."""
    widths = np.quantile(np.sqrt(energy), np.linspace(0.5, 0.95, len(shapes)))
    return Mixture(np.full(len(shapes), -np.log(len(shapes))), -np.log(shapes * widths**shapes))
