"""Freeing rows and columns that have locked on to their outliers.

A short row may fit as many entries as the rank exactly, and call the rest noise. No sweep leaves
such a maximum, but a fit to a few entries drawn at random often does.
"""

import numpy as np

from qmix.models.robust.laws import NoiseMixture
from qmix.models.robust.step import State
from qmix.models.sweep import Factors

_SUSPECTS, _DRAWS = 8, 64
_LONGEST = 30
"""In entries for each factor. Longer rows do not get stuck."""


def _redrawn(values: np.ndarray, side: Factors, other: Factors, noise: NoiseMixture) -> Factors:
    means, design, rng = np.array(side.mean), np.asarray(other.mean), np.random.default_rng(0)
    rank, counts = means.shape[1], np.isfinite(values).sum(1)
    rows = np.flatnonzero((counts > rank + 1) & (counts <= _LONGEST * rank))
    floor = noise.components.sigma.min()
    misfits = np.nanmean(np.log(np.abs(values[rows] - means[rows] @ design.T) + floor), axis=1)
    for row in rows[np.argsort(-misfits)[:_SUSPECTS]]:
        seen = np.flatnonzero(np.isfinite(values[row]))
        drawn = rng.permuted(np.tile(seen, (_DRAWS, 1)), axis=1)[:, :rank]
        fits = (np.linalg.pinv(design[drawn]) @ values[row, drawn, None])[..., 0]
        fits = np.vstack([means[row], fits])
        scores = noise.log_prob(values[row, seen] - fits @ design[seen].T).sum(1)
        scores[0] += 2 * rank + 5  # more than exact fits gain by chance
        means[row] = fits[scores.argmax()]
    return side._replace(mean=means)


def rescued(state: State, values: np.ndarray, noise: NoiseMixture) -> State | None:
    """A state with its worst rows and columns refitted, if that helps any. Gaps are NaN."""
    left = _redrawn(values, state.left, state.right, noise)
    right = _redrawn(values.T, state.right, left, noise)
    if np.array_equal(left.mean, state.left.mean) and np.array_equal(right.mean, state.right.mean):
        return None
    return state._replace(left=left, right=right)
