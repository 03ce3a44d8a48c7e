"""The default recovery: which variances, how fast, and whether the noise has heavy tails."""

from collections.abc import Callable

import numpy as np

from qmix.models.sparse.cavities import Exact, Spectral
from qmix.models.sparse.channel import SCATTER
from qmix.models.sparse.matrix import Columns, Matrix
from qmix.models.sparse.problem import Problem
from qmix.models.sparse.propagation import BRISK, CAUTIOUS, GRADUAL, Posterior, propagate

NEAR_COPY = 0.87
_EXAMINED_COLUMNS = 16
_MAX_EXACT_WORK = 4e9
_MAX_EXACT_ENTRIES = 2**24


def _has_near_copies(matrix: Matrix, mean: Columns) -> bool:
    """Whether another column could stand in for one of those that carry most of the signal."""
    count = int(np.clip(2**24 // max(matrix.shape), 1, _EXAMINED_COLUMNS))
    largest = np.argsort(-np.abs(mean))[:count]
    own = np.arange(len(largest)), largest
    units = np.zeros((len(largest), len(mean)))
    units[own] = 1
    gram = matrix.adjoint(matrix.share * matrix.times(units))
    correlation = np.abs(gram) / gram[own][:, None]
    correlation[own] = 0
    return bool(correlation.max() > NEAR_COPY)


def find_posterior(
    matrix: Matrix, problem: Problem, report: Callable[[float], None]
) -> tuple[Posterior, bool]:
    """The posterior, and whether near copies among the columns were too many to resolve."""
    counts, (rows, columns) = problem.channel.weights, matrix.shape
    spectral = Spectral(matrix, counts)
    pace = GRADUAL if spectral.is_correlated else BRISK
    posterior = propagate(matrix, problem, spectral, pace, report)
    has_copies = _has_near_copies(matrix, posterior.mean)
    if posterior.converged and not has_copies:
        return posterior, False
    entries = rows * columns
    if entries > _MAX_EXACT_ENTRIES or entries * min(rows, columns) > _MAX_EXACT_WORK:
        return posterior, has_copies
    exact = Exact(matrix, counts, problem.has_intercept)
    refined = propagate(matrix, problem, exact, CAUTIOUS, report, posterior.prior)
    if refined.converged or refined.reading.objective > posterior.reading.objective:
        return refined, False
    return posterior, has_copies


def has_heavy_tails(problem: Problem, posterior: Posterior) -> bool:
    """Whether mixing the Gaussian noise over scales predicts left-out rows clearly better."""
    counts, point = problem.channel.weights, posterior.reading.point
    held = problem.with_free(np.zeros(len(point), bool))
    points = point + np.log([0.02, 0.25, 1, 5, 50])[:, None] * np.eye(len(point))[SCATTER]
    masses = np.stack(
        [
            held.improve(at, 1.0, posterior.row_mean, posterior.row_variance, 1.0).cells.log_mass
            for at in points
        ]
    )
    top = masses.max(0)
    relative, mixture = np.exp(masses - top), np.full(len(points), 1 / len(points))
    for _ in range(20):
        mixture *= relative @ (problem.share / (mixture @ relative))
    gain = counts @ (top + np.log(mixture @ relative)) - (masses @ counts).max()
    return gain > max(8, 0.01 * counts.sum())
