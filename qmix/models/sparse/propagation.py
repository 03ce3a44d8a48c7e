"""Expectation propagation: the signal's posterior mean, as its prior and the noise are learned.

Each pass replaces the prior and the cells by normal sites, solves for the mean under them by
conjugate gradients, and takes from that what the rest says about each entry and each row. Plain
message passing takes one gradient step in place of the solve, and diverges on correlated columns.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qmix.models.sparse.cavities import Cavities, Exact, Spectral
from qmix.models.sparse.channel import LOC, SCATTER, Reading
from qmix.models.sparse.matrix import Columns, Matrix, Rows
from qmix.models.sparse.prior import Coordinates, first_prior, update_belief
from qmix.models.sparse.problem import Problem

MAX_PASSES = 300
_MAX_SOLVER_STEPS = 50
_RUNAWAY = 1e12
_WINDOW = 12
_LEAST_SCATTER = 1e-8


class Pace(NamedTuple):
    """How fast to go.

    Attributes:
        step: The longest damped step.
        density: The first share of nonzeros.
        reach: How far the prior may move in a pass.
        damps_sites: Whether to damp the entries' sites, or what the rest says about them.
    """

    step: float
    density: float
    reach: float
    damps_sites: bool = False


BRISK = Pace(0.7, 0.1, 2.0)
# Among correlated columns, a prior that sharpens early locks in the wrong ones.
GRADUAL = Pace(0.7, 0.5, 0.3)
# Exact copies would widen the slab without end, each answering the other. So the prior is held.
CAUTIOUS = Pace(0.4, 0.2, 0.0, damps_sites=True)


class Posterior(NamedTuple):
    """In standard units. `row_mean` and `row_variance` predict each row from the others."""

    mean: Columns
    inclusion: Columns
    reading: Reading
    row_mean: Rows
    row_variance: Rows
    prior: Coordinates
    converged: bool


class _Mean(NamedTuple):
    """x and A x, the slopes of the rows' sites in A x and in x, and the intercept's move."""

    x: Columns
    image: Rows
    slope: Rows
    gradient: Columns
    shift: float


def _solve(
    matrix: Matrix,
    problem: Problem,
    start: _Mean,
    row_sites: tuple[Rows, Rows],
    sites: tuple[Columns, Columns],
    cavities: Cavities,
) -> _Mean:
    """Conjugate gradients, with the intercept profiled out. A site is a precision and a pull."""
    (weights, pull), (precision, push), counts = row_sites, sites, problem.channel.weights
    level = counts * weights / (counts @ weights) * problem.has_intercept
    x, image = start.x, start.image
    slope = pull - weights * image
    shift = counts @ slope / (counts @ weights) * problem.has_intercept
    slope -= shift * weights
    gradient = matrix.adjoint(counts * slope)

    residual = gradient + push - precision * x
    direction = cavities.precondition(residual)
    size = residual @ direction
    freedom = (cavities.precision / (cavities.precision + precision)).sum()
    enough = 0.1 * min(size, 0.05 * freedom)
    for _ in range(_MAX_SOLVER_STEPS):
        if size <= enough:
            break
        change = matrix.times(direction)
        lift = level @ change
        drop = weights * (change - lift)
        bend = matrix.adjoint(counts * drop)
        length = size / (direction @ (bend + precision * direction))
        x, image, shift = x + length * direction, image + length * change, shift - length * lift
        slope, gradient = slope - length * drop, gradient - length * bend
        residual = gradient + push - precision * x
        downhill = cavities.precondition(residual)
        size, before = residual @ downhill, size
        direction = downhill + size / before * direction
    return _Mean(x, image, slope, gradient, shift)


class _Damping:
    """Shortens the steps that turn back: all of them together, and each entry's own."""

    def __init__(self, longest: float):
        self.longest, self.common, self.own, self.last = longest, longest, 1.0, None

    def update(self, step: Columns) -> None:
        if self.last is not None:
            turn = step * self.last
            is_back = turn.sum() < -0.3 * np.linalg.norm(step) * np.linalg.norm(self.last)
            self.common = np.clip(self.common * (0.7 if is_back else 1.1), 0.1, self.longest)
            self.own = np.clip(self.own * np.where(turn < -0.05, 0.6, 1.1), 0.05, 1)
        self.last = step


class _Watch:
    """Decides when the mean has settled, against the posterior's own spread.

    Between near copies of a column it may circle for ever. Then its average has to settle.
    """

    def __init__(self, is_scale_free: bool):
        self.is_scale_free = is_scale_free
        self.last, self.passes = 0.0, 0
        self.sum, self.average = 0.0, None

    def _distance(self, new: Columns, old: Columns | float) -> float:
        """Relative to the norm of `new`."""
        size = np.linalg.norm(new) + 1e-300
        factor = size / (np.linalg.norm(old) + 1e-300) if self.is_scale_free else 1
        return float(np.linalg.norm(new - factor * old) / size)

    def settled(
        self, moments: np.ndarray, spread: float, step: float, is_steady: bool
    ) -> np.ndarray | None:
        """The mean and the inclusion probabilities, stacked, once they are final."""
        mean = moments[0]
        doubt = spread / (np.linalg.norm(mean) + 1e-300)
        allowed = max(min(doubt, 0.3), 0.1 * doubt, 3e-5)
        change, self.last = self._distance(mean, self.last), mean
        if change < 0.03 * step * allowed and is_steady and self.passes > 1:
            return moments
        self.passes, self.sum = self.passes + 1, self.sum + moments
        if self.passes % _WINDOW:
            return None
        before, self.average, self.sum = self.average, self.sum / _WINDOW, 0.0
        # The bar rises slowly, since a longer wait does not end a circling.
        bar = allowed * self.passes / _WINDOW / 20
        if before is not None and self._distance(self.average[0], before[0]) < min(bar, 0.3):
            return (self.average + before) / 2
        return None


def propagate(
    matrix: Matrix,
    problem: Problem,
    find_cavities: Spectral | Exact,
    pace: Pace,
    report: Callable[[float], None],
    prior: Coordinates | None = None,
) -> Posterior:
    """Runs until the mean settles. The prior starts at `prior`, if that is given."""
    rows, columns = matrix.shape
    log_scale = np.log(matrix.scale) - np.log(matrix.scale).mean()
    power = 1 / columns  # of each entry, so that the signal is as strong as the first noise
    density = min(pace.density, max(np.count_nonzero(matrix.share), 1) / columns / 4)
    prior = first_prior(density, power) if prior is None else prior
    sites = np.full(columns, 1 / power), np.zeros(columns)
    mean = _Mean(np.zeros(columns), np.zeros(rows), np.zeros(rows), np.zeros(columns), 0.0)
    row_mean, row_variance = np.zeros(rows), matrix.squares_times(np.full(columns, power))
    precision, pulled = np.zeros(columns), np.zeros(columns)
    point, ridge = problem.start, 1.0
    damping, watch = _Damping(pace.step), _Watch(bool(problem.is_scale_free))

    index = -1
    while True:
        index += 1
        # Noise far below the doubt about A x cannot be measured, and would only make it stiff.
        least = max(0.01 * matrix.share @ row_variance, _LEAST_SCATTER)
        least = max(least, np.exp(point[SCATTER]) * (1 - pace.step)) if index else 1.0
        reading = problem.improve(point, ridge, row_mean, row_variance, least)
        report(float(problem.log_likelihood(reading.objective)))
        is_steady = abs(reading.point[SCATTER] - point[SCATTER]) < 0.1 and reading.error < 0.5
        cells, point, ridge = reading.cells, reading.point.copy(), reading.ridge
        curvature = _positive(cells.curvature, problem.channel.weights)
        curvature = np.maximum(curvature, 1e-6 * cells.precision)
        weights = curvature / np.maximum(1 - curvature * row_variance, 1e-6)
        pull = cells.slope + weights * (row_mean + row_variance * cells.slope)

        cavities = find_cavities(sites[0], weights, curvature)
        mean = _solve(matrix, problem, mean, (weights, pull), sites, cavities)
        point[LOC] += mean.shift

        target = cavities.precision * mean.x + mean.gradient
        common = own = 1.0
        if index:
            surprise = target - cavities.precision * pulled / precision
            damping.update(surprise / np.sqrt(cavities.precision + sites[0]))
            common = damping.common
            own = 1.0 if pace.damps_sites else common * damping.own
        precision = precision + own * (cavities.precision - precision)
        pulled = pulled + own * (target - pulled)
        row_variance = row_variance + common * (cavities.row_variance - row_variance)
        row_mean = row_mean + common * (mean.image - cavities.row_variance * mean.slope - row_mean)

        belief = update_belief(prior, pulled / precision, 1 / precision, log_scale, pace.reach)
        prior, moments = belief.prior, np.stack([belief.mean, belief.inclusion])
        # A site is never wider than the slab, although two modes may ask for that.
        site = 1 / np.maximum(belief.variance, 1e-12 / precision) - precision
        site = np.maximum(site, 1 / (belief.slab + belief.mean**2))
        new = site, (site + precision) * belief.mean - pulled
        share = pace.step if pace.damps_sites else 1.0
        sites = (1 - share) * sites[0] + share * new[0], (1 - share) * sites[1] + share * new[1]

        final = watch.settled(moments, np.sqrt(belief.variance.sum()), common, is_steady)
        has_run_away = not np.abs(belief.mean).max() < _RUNAWAY
        if final is not None or has_run_away or index == MAX_PASSES - 1:
            x, inclusion = moments if final is None else final
            reading = reading._replace(point=point)
            return Posterior(
                x, inclusion, reading, row_mean, row_variance, prior, final is not None
            )


def _positive(curvature: Rows, counts: Rows) -> Rows:
    """Outliers of heavy-tailed noise have negative curvature. It is taken from the other rows."""
    clipped = np.maximum(curvature, 0)
    return clipped * max(counts @ curvature / (counts @ clipped + 1e-300), 0.2)
