"""Points for EM to start from."""

from typing import Any

import numpy as np

from qmix.models.pmf.step import Classes


def _normalised(weights: np.ndarray, factors: np.ndarray, sizes: list[int]) -> Classes:
    sums = np.add.reduceat(factors, np.cumsum([0, *sizes[:-1]]))
    if not ((factors >= 0).all() and (weights >= 0).all() and (sums > 0).all() and weights.any()):
        raise ValueError(
            "The start's weights and each column of its factors must be probabilities."
        )
    return Classes(weights / weights.sum(), factors / np.repeat(sums, sizes, axis=0))


def random_start(rng: np.random.Generator, sizes: list[int], rank: int) -> Classes:
    return _normalised(np.ones(rank), 1 - rng.random((sum(sizes), rank)), sizes)


def given_start(start: Any, sizes: list[int], rank: int) -> Classes:
    weights, factors = np.asarray(start[0], float), [np.asarray(part, float) for part in start[1]]
    if weights.shape != (rank,) or [part.shape for part in factors] != [(n, rank) for n in sizes]:
        raise ValueError(
            f"The start must have {rank} weights, and for each variable a factor of shape "
            f"(levels, {rank}). The numbers of levels are {sizes}."
        )
    stacked = np.concatenate(factors)
    if not np.isfinite(weights.sum() + stacked.sum()):
        raise ValueError("The start must be finite.")
    return _normalised(weights, stacked, sizes)
