"""The learned prior of the signal: a spike at zero, and a slab that may have heavy tails.

It has four coordinates: the log odds of the slab; the log ratio of the weights of the slab's
three normals, each eight times as wide in variance as the last; the log variance of the first;
and an exponent, which is 1 if the signal's entries are alike as given and 0 if they are alike
once the columns have equal scales.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logit

from qmix.models.sparse.matrix import Columns

Coordinates = Float[np.ndarray, " 4"]

_VARIANCES = np.array([0.0, 1.0, 8.0, 64.0])[:, None]
_LOG_WEIGHTS = np.array([[0.0, 1.0, 1.0, 1.0], [0.0, 0.0, 1.0, 2.0]])
_TAIL_MEAN, _TAIL_VARIANCE = -4.0, 2.25


class Belief(NamedTuple):
    """The posterior of each entry, given a normal message about it.

    Attributes:
        inclusion: The probability that the entry is not zero.
        slab: The variance of the slab's first normal.
        evidence, score, information: The log posterior of the coordinates, and its slopes.
    """

    prior: Coordinates
    mean: Columns
    variance: Columns
    inclusion: Columns
    slab: Columns
    evidence: float
    score: Coordinates
    information: Float[np.ndarray, "4 4"]


def first_prior(density: float, variance: float) -> Coordinates:
    """A prior under which about `density` of the entries are not zero."""
    return np.array([logit(density), _TAIL_MEAN, np.log(variance / density), 0.5])


def _hyperprior(prior: Coordinates, count: int, noise: float) -> tuple[float, list, list]:
    """Weak: at least one entry, few rather than many, and a slab that stands out of the noise."""
    odds, tail, log_variance, exponent = prior
    density = float(expit(odds))
    # A wider slab makes the messages noisier. Without the cap and the pull towards the data's own
    # scale, the two would chase each other where the rows say little.
    empty, hidden = 0.25 / (count * density), 2 * min(noise, 0.1) * np.exp(-log_variance)
    wide = max(log_variance, 0)
    tail, exponent = tail - _TAIL_MEAN, exponent - 0.5
    value = -np.log(density) / 4 - empty - np.logaddexp(0, odds) / 2
    value -= tail**2 / (2 * _TAIL_VARIANCE) + log_variance / 4 + hidden + 2 * exponent**2
    value -= wide**2 / 8
    by_odds = (empty - 0.25) * (1 - density) - density / 2
    score = [by_odds, -tail / _TAIL_VARIANCE, hidden - 0.25 - wide / 4, -4 * exponent]
    return value, score, [0.25 + empty, 1 / _TAIL_VARIANCE, hidden + 0.5, 4.0]


def _believe(prior: Coordinates, seen: Columns, noise: Columns, log_scale: Columns) -> Belief:
    log_weights = prior[:2] @ _LOG_WEIGHTS
    log_weights -= np.logaddexp.reduce(log_weights)
    slab = np.exp(prior[2] + 2 * prior[3] * log_scale)
    total = _VARIANCES * slab + noise
    kept, distance = _VARIANCES * slab / total, seen**2 / total
    joint = log_weights[:, None] - (np.log(total) + distance) / 2
    top = joint.max(0)
    share = np.exp(joint - top)
    mass = share.sum(0)
    share /= mass
    mean = (share * kept).sum(0) * seen
    variance = (share * (kept * noise + (kept * seen - mean) ** 2)).sum(0)

    by_weights = _LOG_WEIGHTS @ (share - np.exp(log_weights)[:, None])
    by_variance = (share * kept * (distance - 1)).sum(0) / 2
    scores = np.vstack([by_weights, by_variance, 2 * log_scale * by_variance])
    value, score, information = _hyperprior(prior, len(seen), np.exp(np.log(noise).mean()))
    return Belief(
        prior,
        mean,
        variance,
        1 - share[0],
        slab,
        value + (top + np.log(mass)).sum(),
        scores.sum(1) + score,
        scores @ scores.T + np.diag(information),
    )


def update_belief(
    prior: Coordinates, seen: Columns, noise: Columns, log_scale: Columns, reach: float
) -> Belief:
    """Improves the prior by up to `reach`, given seen ~ N(x, noise), and applies it."""
    belief = _believe(prior, seen, noise, log_scale)
    for _ in range(int(np.ceil(reach))):
        step = np.linalg.solve(belief.information, belief.score)
        if step @ belief.score < 1e-4:
            break
        step /= max(1, np.abs(step).max() / min(reach, 1))
        for shrink in 1, 3, 9, 27:
            moved = belief.prior + step / shrink
            moved[3] = np.clip(moved[3], 0, 1)
            if (trial := _believe(moved, seen, noise, log_scale)).evidence >= belief.evidence:
                belief = trial
                break
    return belief
