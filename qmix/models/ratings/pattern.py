"""What is known from who rated what, whatever the ratings were."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

Sparse = Any
"""A SciPy sparse array, whose operators type checkers cannot follow."""

_MOST_VECTORS = 32
_ROWS_PER_FEATURE = 10
_EXTRA_DEGREE = 5
"""Keeps islands of a few ratings from taking the leading singular vectors."""


def leading_vectors(matrix: Sparse, count: int, rounds: int) -> np.ndarray:
    """About the leading right singular vectors, by subspace iteration from a fixed start."""
    basis = np.random.default_rng(0).standard_normal((matrix.shape[1], count + 8), np.float32)
    for _ in range(rounds):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    image = matrix @ basis
    return basis @ np.linalg.eigh(image.T @ image)[1][:, ::-1][:, :count]


class Pattern(NamedTuple):
    """Takes rows of the who-rated-what matrix to standardised features, a constant first."""

    loadings: Float[np.ndarray, "others vectors"]
    least_count: float
    center: Float[np.ndarray, " features"]
    factor: Float[np.ndarray, " features"]

    def _raw(self, rated: Sparse) -> np.ndarray:
        count = np.maximum(rated.sum(1), self.least_count).astype(np.float32)[:, None]
        size = np.log(count)
        return np.hstack([np.ones_like(size), size, size**2, rated @ self.loadings / count**0.5])

    def features(self, rated: Sparse) -> Float[np.ndarray, "rows features"]:
        raw = self._raw(rated)[:, : len(self.center)]
        return np.clip((raw - self.center) * self.factor, -8, 8)


def _standardized(rated: Sparse, loadings: np.ndarray) -> Pattern:
    count = min(1 + rated.shape[0] // _ROWS_PER_FEATURE, 3 + loadings.shape[1])
    least = float(rated.sum(1)[:-1].min())
    pattern = Pattern(loadings[:, : max(count - 3, 0)], least, np.zeros(0), np.zeros(0))
    raw = pattern._raw(rated)[:-1, :count]
    center, spread = raw.mean(0, float), raw.std(0, float)
    factor = (spread > 1e-4) / np.maximum(spread, 1e-4)  # all alike, as in a full matrix
    center[0], factor[0] = 0, 1
    return pattern._replace(center=center.astype(np.float32), factor=factor.astype(np.float32))


def find_patterns(rated: Sparse) -> tuple[Pattern, Pattern]:
    """For users and for items. The matrix ends with an empty row and column, for strangers."""
    by_user, by_item = ((rated.sum(axis)[:, None] + _EXTRA_DEGREE) ** -0.5 for axis in (1, 0))
    scaled = sparse.csr_array(rated * by_user * by_item.T)
    # The first vector only repeats the counts.
    right = leading_vectors(scaled, min(_MOST_VECTORS + 1, *rated.shape), rounds=4)[:, 1:]
    return (
        _standardized(rated, right * by_item),
        _standardized(rated.T, scaled @ right * by_user),
    )
