"""Signs that a point is at the edge of the valid models."""

import math

import jax.numpy as jnp
import numpy as np
from scipy import linalg

from qmix.estimation.chart import Point, Vectors
from qmix.integrate.standard import location


def weakest_axis(point: Point) -> tuple[float, np.ndarray, Vectors]:
    """The correlation's least eigenvalue, its vector, and the unit whitened step that grows it."""
    chart, chol = point.chart, point.standard.law.chol
    left, values, right = np.linalg.svd(chol)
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
