"""Where a fit starts: thresholds from the shares of the levels, factors from singular vectors."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse, special

from qmix.families.base import AbstractFamily
from qmix.models.ratings.data import Ratings, is_number
from qmix.models.ratings.law import make_model
from qmix.models.ratings.pattern import leading_vectors
from qmix.models.ratings.scale import Scale

_SPREAD = 1.25
"""The latent values' standard deviation over the noise's, at the start."""


class Start(NamedTuple):
    """`values` stands in for the latent value of each level, less the noise's loc."""

    scale: Scale
    noise: AbstractFamily
    values: Float[np.ndarray, " levels"]
    spread: float


def level_values(levels: list) -> Float[np.ndarray, " levels"]:
    """The levels as numbers; words count from 0."""
    return np.array(levels if all(map(is_number, levels)) else range(len(levels)), float)


def _checked_thresholds(thresholds: Any, levels: list) -> np.ndarray:
    cuts = np.atleast_1d(np.asarray(thresholds, float))
    if cuts.shape != (len(levels) - 1,):
        raise ValueError(
            f"{len(levels)} levels need {len(levels) - 1} thresholds, not {cuts.size}. "
            "If some level was never given, list them all with levels=."
        )
    if not (np.isfinite(cuts).all() and (np.diff(cuts) > 0).all()):
        raise ValueError(f"thresholds must be finite and increasing, not {cuts.tolist()}.")
    return cuts


def start_model(
    data: Ratings, kind: type[AbstractFamily], given: dict, thresholds: Any, exact: bool
) -> Start:
    counts = np.bincount(data.level, minlength=len(data.levels)) + 0.5
    shares = counts / counts.sum()
    quantiles = special.ndtri(np.cumsum(shares)[:-1])
    density = np.exp(-(quantiles**2) / 2)
    unit = _SPREAD * np.sqrt(given.get("scatter", np.ones(1)).item())
    if exact:
        values = level_values(data.levels)
        cuts = (values[1:] + values[:-1]) / 2
    elif thresholds is None:
        cuts = unit * quantiles + given.get("loc", np.zeros(1)).item()
        values = cuts[0] + unit * (special.ndtri(np.cumsum(shares) - shares / 2) - quantiles[0])
    else:
        cuts = _checked_thresholds(thresholds, data.levels)
        gap = np.diff(cuts).mean() if len(cuts) > 1 else 2 * unit
        values = np.r_[cuts[0] - gap / 2, (cuts[1:] + cuts[:-1]) / 2, cuts[-1] + gap / 2]
    center = shares @ values
    spread = float(np.sqrt(shares @ (values - center) ** 2))
    if len(cuts) == 1 and not exact:
        spread = max(spread, unit / 2)  # a rare level says nothing about the scale
    noise = make_model(kind, given, center, (spread / _SPREAD) ** 2)
    stretch = np.zeros((1, len(cuts) - 1))
    scale = Scale(cuts, density / density.sum(), stretch, values if exact else None)
    return Start(scale, noise, values - noise.loc, spread)


def start_users(data: Ratings, start: Start, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Each user's bias, and factors with unit mean square."""
    residual = (start.values / start.spread).astype(np.float32)[data.level]
    residual -= residual.mean()
    weight, bias = np.float32(1), np.zeros(0)
    for owner in (data.item, data.user):
        counts = np.bincount(owner)
        bias = np.bincount(owner, residual) / (counts + 5)
        residual -= bias.astype(np.float32)[owner]
        weight = weight * ((counts + 20) ** -0.5).astype(np.float32)[owner]
    matrix = sparse.csr_array((residual * weight, (data.user, data.item)))
    factors = leading_vectors(matrix.T, rank, rounds=2) * np.sqrt(len(bias))
    return bias * start.spread, factors
