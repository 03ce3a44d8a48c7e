"""Maxima at the edge of the valid models: singular scatter, limits of the shape, and spikes."""

import math

import jax.numpy as jnp
import numpy as np
from scipy import linalg

from qmix.estimation.ascent import Ascent, Step
from qmix.estimation.chart import Point
from qmix.estimation.curvature import Curvature
from qmix.estimation.subspace import Vectors
from qmix.integrate.standard import location

_PATIENCE = 15


def weakest_axis(point: Point) -> tuple[float, np.ndarray, Vectors]:
    """The correlation's least eigenvalue, its vector, and the unit whitened step that grows it."""
    chart, (left, values, right) = point.chart, point.principal_axes
    direction = np.zeros(chart.size)
    square = right[-1][chart.row] * right[-1][chart.column]
    direction[chart.at["scatter"]] = square * math.sqrt(2) / chart.root_two
    return float(values[-1] ** 2), left[:, -1], direction


def sits_on_spike(point: Point) -> bool:
    """Whether the density has a pole at its location, and an exact row lies on it."""
    data, standard = point.chart.setup.data, point.standard
    mixing, exact = standard.law.mixing, data.is_exact.all(1)
    if not (len(point.shape) and mixing.is_continuous and exact.any()) or mixing.spread < 1:
        return False
    residuals = (data.lower - location(standard, data))[exact]
    whitened = linalg.solve_triangular(point.root, residuals.T, lower=True)
    if np.linalg.norm(whitened, axis=0).min() > 0.03:
        return False
    # At the location the density is the mean of z^(-dim/2). Does a tiny z still add to it?
    smaller, small = mixing.log_density(jnp.array([-8.0, -7.0]))
    return bool(small - smaller < data.dim / 2)


class Lookout:
    """Watches a climb for boundaries, which steps alone approach ever more slowly.

    Attributes:
        singular: The direction in which the scatter collapsed, once it has.
    """

    def __init__(self, ascent: Ascent, first_scale: np.ndarray):
        self.ascent, self.first_scale = ascent, first_scale
        self.tried_limits = np.zeros(len(ascent.limits), int)
        self.singular: np.ndarray | None = None

    def has_stalled(self) -> bool:
        """Whether many steps have gained next to nothing, as they do on the way to a boundary."""
        ascent = self.ascent
        if len(ascent.gains) < _PATIENCE:
            return False
        gain = sum(ascent.gains[-_PATIENCE:])
        least, axis, _ = weakest_axis(ascent.here.point)
        if least < 1e-4 and gain < 0.03:
            self.singular = axis
        return gain < (0.01 if ascent.curvature.flat.any() else 1e-3) or ascent.radius < 1e-7

    def has_collapsed(self) -> bool:
        ascent = self.ascent
        point = ascent.here.point
        change = np.log(point.standard.scale / self.first_scale)
        least, axis, _ = weakest_axis(point)
        if least < (1e-8 if ascent.sample.dtype == np.float32 else 1e-11):
            self.singular = axis
        elif np.abs(change).max() > 14:
            self.singular = (np.abs(change) > 10).astype(float)
        return self.singular is not None

    def jumps_to_limit(self, step: Step, settled: bool) -> bool:
        """Jumps to a shape's limit once the data cannot tell it from here: steps would crawl."""
        ascent = self.ascent
        chart, here = ascent.chart, ascent.here
        shapes, box = chart.setup.shape_chart, chart.setup.shape_chart.box
        for k in np.flatnonzero(ascent.limits == 0):
            axis = chart.shape_axes[k]
            outward = here.point.shape[k] - shapes.starts[k]
            side = int(np.sign(outward))
            heading = settled or side * (axis @ step.move) > 0.5
            if abs(outward) < 2 or not heading or ascent.curvature.deviation(axis) < 5:
                continue
            if self.tried_limits[k] >= (3 if settled else 2):
                continue
            self.tried_limits[k] += 1
            vector = here.point.vector.copy()
            vector[chart.at["shape"].start + k] = box[(side + 1) // 2, k]
            trial = ascent.read(Point(chart, vector, here.point.structured), with_information=True)
            if not trial.is_finite:
                continue
            space = trial.point.allowed_steps(axis[None])
            curvature = Curvature(trial, space, ascent.sample)
            score = curvature.without(space.project(trial.score), curvature.flat)
            regained = min(score @ curvature.solve(score) / 2, 1.0)
            if (
                trial.log_likelihood + regained
                > here.log_likelihood - 0.01 - ascent.sample.rounding
            ):
                ascent.arrive(trial)
                ascent.previous_size = math.inf
                return True
        return False

    def slides_to_singular(self) -> bool:
        """Quarters the least eigenvalue for as long as the likelihood does not fall."""
        ascent = self.ascent
        least, axis, direction = weakest_axis(ascent.here.point)
        if least > 0.2 or ascent.chart.setup.faults or ascent.curvature.deviation(direction) < 0.5:
            return False
        first = best = ascent.here.log_likelihood
        while least > 1e-6 or self.singular is None:
            allowed = ascent.space.project(direction)
            target = ascent.here.point.moved(
                -0.75 / math.sqrt(2) * allowed / max(allowed @ direction, 1e-9)
            )
            if target is None or weakest_axis(target)[0] > least / 2:
                break  # what is held, or the structure, keeps the scatter from shrinking
            trial = ascent.read(target, with_information=True)
            if not (trial.is_finite and trial.log_likelihood > best - 0.01):
                margin = 0.01 + 3 * trial.log_likelihood_error
                if best > first + margin and trial.log_likelihood < best - margin:
                    self.singular = None  # a rise and then a fall: the maximum lies between
                break
            self.singular, best = axis, max(best, trial.log_likelihood)
            ascent.arrive(trial)
            least, axis, direction = weakest_axis(target)
        return self.singular is not None
