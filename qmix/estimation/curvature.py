"""The climb's model of the log-likelihood's curvature, and the errors that follow from it."""

import functools

import numpy as np

from qmix.estimation.sample import Reading, Sample
from qmix.estimation.subspace import Subspace, Vectors

FLAT = 0.005
"""Total information below which a direction is flat: its standard error is 14 whitened units."""
WEAK = 3.0
"""Total information below which the likelihood may be far from quadratic."""
_FLOOR = 1e-3
_MEMORY = 10


def _capped(information: np.ndarray, sample: Sample) -> np.ndarray:
    """Far from the maximum, squared scores dwarf a curvature that has a bound. Most have one."""
    diagonal = np.diagonal(information) if information.ndim == 2 else information
    factor = 1 / np.maximum(diagonal / (30 * sample.weight), 1)
    factor[sample.chart.at["skew"]] = factor[sample.chart.at["thresholds"]] = 1
    return information * (np.sqrt(factor * factor[:, None]) if information.ndim == 2 else factor)


def _shrunk(information: np.ndarray, sample: Sample) -> np.ndarray:
    """With few rows the outer product of scores is noisy or singular: pull it to its diagonal."""
    if information.ndim == 1:
        return information
    chart, rows = sample.chart, sample.weight
    size = chart.free_count if chart.setup.form else chart.size
    diagonal = np.maximum(np.diagonal(information), 0)
    shrinkage = (2 * size / rows) ** 2
    if not (chart.setup.shape_chart.free or chart.setup.form) and size >= 30:
        # Ledoit and Wolf's weight. It would hide the weak directions that a free shape brings.
        noise = (diagonal.sum() ** 2 - diagonal @ diagonal) / rows
        shrinkage = max(
            shrinkage, noise / max((information**2).sum() - diagonal @ diagonal, 1e-300)
        )
    shrinkage = min(shrinkage, 1)
    return (1 - shrinkage) * information + shrinkage * np.diag(diagonal)


class Curvature:
    """The outer product of the rows' scores in its eigenbasis. With many parameters, its diagonal.

    Attributes:
        flat: Marks the directions whose information cannot be told from none.
        unresolved: Marks the flat or weak directions in which noise hides the slope.
    """

    def __init__(self, reading: Reading, space: Subspace, sample: Sample):
        assert reading.information is not None
        self.point, self.space, self.information = reading.point, space, reading.information
        self.vectors, self._judged = None, None
        values = _capped(reading.information, sample)
        if values.ndim == 2 or space.is_allowed:
            values, self.vectors = space.eigen(_shrunk(values, sample))
        self.noise = np.sqrt((self.into(reading.noise) ** 2).sum(0))
        doubt = np.minimum(
            3 * self.noise**2 * sample.weight_norm / sample.weight, 1e-3 * sample.weight
        )
        self.flat = values < FLAT + doubt
        is_noisy = self.noise > np.maximum(0.3 * np.sqrt(np.abs(values)), FLAT)
        self.unresolved = is_noisy & (self.flat | (values < WEAK))
        plain = not sample.chart.setup.shape_chart.shapes and not len(sample.chart.threshold_root)
        # Gaussian cells never hold more information than exact rows.
        self.values = np.clip(values, _FLOOR + doubt, sample.weight if plain else np.inf)

    def into(self, vectors: Vectors) -> Vectors:
        return vectors if self.vectors is None else vectors @ self.vectors.T

    def out_of(self, components: Vectors) -> Vectors:
        return self.space.project(components) if self.vectors is None else components @ self.vectors

    def solve(self, scores: Vectors, damping: float = 0.0) -> Vectors:
        return self.out_of(self.into(scores) / (self.values + damping))

    def without(self, vectors: Vectors, directions: np.ndarray) -> Vectors:
        return (
            vectors - self.out_of(self.into(vectors) * directions) if directions.any() else vectors
        )

    def deviation(self, direction: Vectors) -> float:
        """The standard error of a linear function of the whitened step."""
        direction = self.space.project(direction)
        return float(np.sqrt(max(direction @ self.solve(direction), 0)))

    def noise_along(self, direction: Vectors, reading: Reading) -> float:
        """The noise in a linear function of the estimate, in its standard errors."""
        response = self.solve(self.space.project(direction))
        return float(np.linalg.norm(reading.noise @ response)) / self.deviation(direction)

    @functools.cached_property
    def _precision(self) -> np.ndarray:
        """For each entry of the flat vector, one over its variance and over their number."""
        root = np.where(self.flat, 0, self.values**-0.5)
        if self.vectors is None:
            probes = np.random.default_rng(0).choice([-0.125, 0.125], (64, len(root)))
            draws = self.out_of(probes * root)
        else:
            draws = self.vectors * root[:, None]
        variance = (self.point.to_natural(draws) ** 2).sum(0)
        counted = ~self.point.chart.is_held & (variance > 0)
        counted[: self.point.chart.dim] &= ~self.point.chart.setup.floating
        counted[self.point.chart.at["shape"]] &= variance[self.point.chart.at["shape"]] > 1e-20
        return counted / np.where(counted, variance, 1) / max(counted.sum(), 1)

    def mean_square(self, steps: Vectors) -> np.ndarray:
        """Each step's mean square over the parameters, in their standard errors."""
        return self.point.to_natural(steps) ** 2 @ self._precision

    @functools.cached_property
    def shape_deviations(self) -> np.ndarray:
        return np.array([self.deviation(axis) for axis in self.point.chart.shape_axes])

    def integration_error(self, reading: Reading) -> float:
        """The root mean square distance that noise and bias put between two maxima."""
        if not reading.noise.any():
            return 0.0
        if self._judged is None or self._judged[0] is not reading:
            self._judged = reading, self._integration_error(reading)
        return self._judged[1]

    def _integration_error(self, reading: Reading) -> float:
        noise, bias = (
            self.solve(self.without(self.space.project(part), self.flat))
            for part in (reading.noise, reading.bias)
        )
        bias_square = self.mean_square(bias.sum(0)) - self.mean_square(bias).sum()
        return float(np.sqrt(self.mean_square(noise).sum() + max(bias_square, 0)))


class Secants:
    """Recent steps and the changes of score over them, which correct a `Curvature` (L-BFGS)."""

    def __init__(self):
        self.pairs: list[tuple[Vectors, Vectors]] = []

    def add(self, step: Vectors, fall: Vectors) -> None:
        if step @ fall > 1e-4 * np.linalg.norm(step) * np.linalg.norm(fall):
            self.pairs = [*self.pairs[1 - _MEMORY :], (step, fall)]

    def solve(self, score: Vectors, curvature: Curvature, damping: float) -> Vectors:
        pairs = [(step, fall + damping * step) for step, fall in self.pairs]
        shares = []
        for step, fall in reversed(pairs):
            shares.append(step @ score / (step @ fall))
            score = score - shares[-1] * fall
        result = curvature.solve(score, damping)
        for (step, fall), share in zip(pairs, reversed(shares)):
            result = result + (share - fall @ result / (step @ fall)) * step
        return result
