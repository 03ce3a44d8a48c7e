"""Starts for the climb: Gaussian margins with pairwise correlations, or a reweighted t law."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float
from scipy import special

from qmix.data.boxes import Boxes
from qmix.families.base import AbstractFamily
from qmix.families.shape import shapes_of
from qmix.special.arrays import Numbers
from qmix.special.normal import LOG_SQRT_2PI

Vector = Float[np.ndarray, " _"]
Matrix = Float[np.ndarray, "_ _"]

_HERMITE_TERMS = 12
_TAIL_SHARE = 0.1
_START_DF, _REWEIGHTINGS = 6.0, 5
_LEAST_EIGENVALUE = 1e-10


class _Cells(NamedTuple):
    """The distinct cells of all columns, end to end."""

    lower: Vector
    upper: Vector
    point: Vector
    weight: Vector
    column: np.ndarray
    starts: np.ndarray
    """The index of each column's first cell. Its weights sum to 1, unless it is empty."""

    def column_means(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(self.weight * values, self.starts)

    def with_bounds(self, lower: Vector, upper: Vector) -> "_Cells":
        points = _inner_points(lower, upper, self.column, self.starts)
        return self._replace(lower=lower, upper=upper, point=points)


def representative(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """A finite point of each cell: its middle, or its one end, or 0."""
    low = np.where(np.isinf(lower), np.where(np.isinf(upper), 0, upper), lower)
    return (low + np.where(np.isinf(upper), low, upper)) / 2


def _inner_points(lower: Vector, upper: Vector, column: np.ndarray, starts: np.ndarray) -> Vector:
    """A point of each cell that ignores a column's outermost ends, where 1e30 may mean infinity."""
    is_cell, seen = lower < upper, np.isfinite(lower) | np.isfinite(upper)
    least = np.minimum.reduceat(np.where(seen, lower, np.inf), starts)[column]
    most = np.maximum.reduceat(np.where(seen, upper, -np.inf), starts)[column]
    low = np.where(is_cell & (lower == least), -np.inf, lower)
    high = np.where(is_cell & (upper == most), np.inf, upper)
    spans = np.isinf(low) & np.isinf(high)
    return representative(np.where(spans, lower, low), np.where(spans, upper, high))


def _distinct_cells(
    lower: Matrix, upper: Matrix, weights: Vector, robust: bool
) -> tuple[_Cells, np.ndarray]:
    """The cells, and each entry's index among them. Every problem's columns count apart."""
    *lead, rows, dim = lower.shape
    low, high = (np.ascontiguousarray(side.mT).reshape(-1, rows) for side in (lower, upper))
    shares = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    shares = np.repeat(shares.reshape(-1, rows), dim, 0).ravel()
    # Any key that brings equal cells together will do. If it fails to, some are counted apart.
    keys = np.clip(low, -1e30, 1e30).astype(np.float32) + np.clip(high, -1e29, 1e29).astype(
        np.float32
    )
    order = (np.argsort(keys) + rows * np.arange(len(low))[:, None]).ravel()
    low, high = low.ravel()[order], high.ravel()[order]
    is_new = np.concatenate([[True], (low[1:] != low[:-1]) | (high[1:] != high[:-1])])
    is_new[::rows] = True
    starts, index = np.flatnonzero(is_new), np.empty(len(order), np.intp)
    index[order] = np.cumsum(is_new) - 1
    low, high, column = low[starts], high[starts], starts // rows
    weight = np.bincount(index, shares) * (np.isfinite(low) | np.isfinite(high))
    starts = np.flatnonzero(starts % rows == 0)
    weight /= np.maximum(np.add.reduceat(weight, starts), 1e-300)[column]
    cells = _Cells(low, high, low, weight, column, starts).with_bounds(low, high)
    cells = _censor_tails(cells) if robust else cells
    return cells, index.reshape(*lead, dim, rows).mT


def _censor_tails(cells: _Cells) -> _Cells:
    """So that outliers do not set the scale of a heavy-tailed law."""
    low, high, points, weight, column, _ = cells
    order, totals = np.lexsort((points, column)), cells.column_means(np.ones(1))
    targets = np.cumsum(totals) - totals * np.array([[1 - _TAIL_SHARE], [_TAIL_SHARE]])
    places = np.minimum(np.searchsorted(np.cumsum(weight[order]), targets), len(order) - 1)
    least, most = points[order[places]][:, column]
    below, above = (high < least) & (least < most), (low > most) & (least < most)
    low, high = (
        np.where(below, -np.inf, np.where(above, most, low)),
        np.where(above, np.inf, np.where(below, least, high)),
    )
    return cells.with_bounds(low, high)


def _hermite_means(cells: _Cells, mean: Vector, deviation: Vector, terms: int) -> list[Vector]:
    """E[He_k(y) | cell] for k = 1..terms, where y is the standardised value."""
    a, b = (
        np.clip((bound - mean[cells.column]) / deviation[cells.column], -1e3, 1e3)
        for bound in (cells.lower, cells.upper)
    )
    middle, wide = (a + b) / 2, np.flatnonzero(b - a >= 1e-4)
    ends = np.array([a[wide], b[wide]])
    bottom, top = special.log_ndtr(np.where(middle[wide] > 0, -ends[::-1], ends))
    edge = np.exp(-(ends**2) / 2 - LOG_SQRT_2PI - top) / -np.expm1(bottom - top)
    # A narrow cell's mean of He_k is that at its middle; a wide one's needs He_(k-1) at its ends.
    means = _hermite(middle, terms + 1)[1:]
    for at_middle, at_ends in zip(means, _hermite(ends, terms)):
        at_middle[wide] = at_ends[0] * edge[0] - at_ends[1] * edge[1]
    return means


def _hermite(x: np.ndarray, count: int) -> list[np.ndarray]:
    values = [np.ones_like(x), x]
    for k in range(1, count - 1):
        values.append(x * values[k] - k * values[k - 1])
    return values[:count]


def _margins(
    cells: _Cells,
    held_mean: Vector,
    held_deviation: Vector,
    *,
    tolerance: float,
    rounds: int = 25,
) -> tuple[Vector, Vector]:
    """Each column's Gaussian fit, by scoring. NaN marks a value that is not held."""
    free_mean, free_deviation = np.isnan(held_mean), np.isnan(held_deviation)
    points = cells.point
    mean = np.where(free_mean, cells.column_means(points), held_mean)
    deviation = np.sqrt(cells.column_means((points - mean[cells.column]) ** 2))
    deviation = np.where(free_deviation, np.where(deviation > 0, deviation, 1), held_deviation)
    for _ in range(rounds):
        first, second = _hermite_means(cells, mean, deviation, 2)
        by_mean = first * free_mean[cells.column]
        by_scale = second * free_deviation[cells.column] / math.sqrt(2)
        products = (by_mean, by_scale, by_mean**2, by_scale**2, by_mean * by_scale)
        g, h, a, b, c = map(cells.column_means, products)
        # Cells hold no more information than exact values, whatever outliers suggest.
        c = c / np.sqrt(np.maximum(a, 1) * np.maximum(b, 1))
        a, b = np.minimum(a, 1) + 0.01, np.minimum(b, 1) + 0.01
        move = np.clip(np.stack([b * g - c * h, a * h - c * g]) / (a * b - c * c), -1, 1)
        mean = mean + move[0] * deviation
        deviation = deviation * np.exp(move[1] / math.sqrt(2))
        if np.abs(move).max() < tolerance:
            break
    return mean, deviation


def gaussian_margins(
    lower: Matrix, upper: Matrix, weights: Vector, held_mean: Vector, held_deviation: Vector
) -> tuple[Vector, Vector]:
    """Each column's mean and standard deviation, by maximum likelihood."""
    cells = _distinct_cells(lower, upper, weights, robust=False)[0]
    return _margins(cells, held_mean, held_deviation, tolerance=1e-8, rounds=2000)


def _correlation(products: Matrix, series: Matrix) -> Matrix:
    """Solves products = sum_k rho^k series[k] series[k]' for each pair, by bisection."""
    coefficients, diagonal = series[..., None] * series[..., None, :], np.eye(series.shape[-1])
    if not series[1:].any() or len(diagonal) == 1:
        return np.where(diagonal, 1, np.clip(products / coefficients[0], 1e-12 - 1, 1 - 1e-12))
    rho = np.zeros_like(products)
    for step in 0.5 ** np.arange(1, 15):
        value = np.zeros_like(rho)
        for coefficient in coefficients[::-1]:
            value = (value + coefficient) * rho
        rho = rho + step * np.sign(products - value)
    return np.where(diagonal, 1, rho)


def _outer(vectors: np.ndarray) -> np.ndarray:
    return vectors[..., None] * vectors[..., None, :]


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def make_definite(matrix: Matrix, floor: float | np.ndarray) -> Matrix:
    """Raises the eigenvalues of the matrix's correlation to about `floor`, keeping its diagonal."""
    values, vectors = np.linalg.eigh(matrix / _outer(np.sqrt(_diagonal(matrix))))
    unit = (vectors * np.maximum(values, np.asarray(floor)[..., None])[..., None, :]) @ vectors.mT
    return (unit + unit.mT) / 2 * _outer(np.sqrt(_diagonal(matrix) / _diagonal(unit)))


def gaussian_start(
    data: Boxes,
    lower: Matrix,
    upper: Matrix,
    held_mean: Vector,
    held_deviation: Vector,
    robust: bool,
    free_covariates: np.ndarray,
) -> dict[str, np.ndarray]:
    """loc, scatter and coef for latent bounds `lower` and `upper`. Leading axes count problems.

    The covariance of two entries' conditional means is a power series in their correlation
    (Mehler's formula), which undoes the attenuation that quantizing causes.
    """
    shape, weights = (
        (*lower.shape[:-2], data.dim),
        data.weights / data.weights.sum(-1, keepdims=True),
    )
    cells, index = _distinct_cells(lower, upper, weights, robust)
    known = (np.broadcast_to(a, shape).ravel() for a in (held_mean, held_deviation))
    # A Gaussian's margins are nearly its answer. Those of another family are only a rough guide.
    mean, deviation = _margins(cells, *known, tolerance=0.05 if robust else 1e-3)
    needs_series = data.dim > 1 and (cells.lower != cells.upper)[cells.weight > 0].any()
    hermite = _hermite_means(cells, mean, deviation, _HERMITE_TERMS if needs_series else 1)
    expected = hermite[0]
    series = np.array(
        [
            cells.column_means(expected * term) / math.sqrt(math.factorial(k))
            for k, term in enumerate(hermite, 1)
        ]
    )
    kept = series[0] = np.maximum(series[0], 1e-3)
    exact_share = cells.column_means(cells.lower == cells.upper)
    lost = np.where(exact_share > 1 - 1e-9, 0, np.clip(1 - kept, 1e-6, 1))
    # Where little is lost the higher terms are small, and their estimates are mostly outliers.
    higher = np.maximum((series[1:] ** 2).sum(0), 1e-300)
    series[1:] *= np.where(lost < 0.03, 0, np.sqrt(np.minimum(kept * lost / higher, 1)))
    series[0] = np.where(lost < 0.03, np.sqrt(kept * (1 - lost)), kept)

    mean, deviation, lost = (a.reshape(shape) for a in (mean, deviation, lost))
    series, across = series.reshape(-1, *shape), weights[..., None, :]
    scores, seen = expected[index], np.isfinite(lower) | np.isfinite(upper)
    together = 1.0 if seen.all() else np.maximum((seen.mT * across) @ seen, 1e-300)
    correlation = _correlation((scores.mT * across) @ scores / together, series)
    start = {"loc": mean}
    if data.covariates is not None:
        center = across @ data.covariates
        size = np.sqrt(across @ (data.covariates - center) ** 2)
        size = np.where(free_covariates & (size > 1e-13 * np.abs(center)), size, np.inf)
        design = (data.covariates - center) / size
        gram, cross = (design.mT * across) @ design, (design.mT * across) @ scores
        cross /= np.maximum(across @ seen, 1e-300) * series[0][..., None, :]
        coef = np.linalg.pinv(gram, rcond=1e-12, hermitian=True) @ cross
        room = 1 - np.maximum(0.2 * lost, 1e-10)
        coef *= np.sqrt(room / np.maximum((coef * cross).sum(-2), room))[..., None, :]
        correlation = correlation - coef.mT @ gram @ coef
        start["coef"] = coef * deviation[..., None, :] / size.mT
        start["loc"] = mean - (center @ start["coef"])[..., 0, :]
    floor = np.maximum(0.1 * lost.mean(-1) + 0.1 * (1 - seen.mean((-2, -1))), _LEAST_EIGENVALUE)
    start["scatter"] = make_definite(correlation, floor) * _outer(deviation)
    return start


@jax.jit
def mixing_center(family: AbstractFamily) -> Numbers:
    return family.mixing().center


def reweighted_start(
    data: Boxes, family: AbstractFamily, held_mean: Vector
) -> dict[str, np.ndarray] | None:
    """loc and scatter for exact rows, from a t law. None if a column is mostly one value."""
    x, tail = np.ascontiguousarray(data.lower.mT), int(_TAIL_SHARE * data.rows)
    ends = np.sort(x)[..., [tail, -1 - tail]]
    center, unit = ends.mean(-1), np.ptp(ends, axis=-1) / 2.5
    if not (unit > 0).all():
        return None
    is_free = np.isnan(held_mean)
    center = np.where(is_free, center, held_mean)
    x = np.clip((x - center[..., None]) / unit[..., None], -1e50, 1e50)
    scatter = np.eye(data.dim)
    for _ in range(_REWEIGHTINGS):
        whitened = np.linalg.inv(np.linalg.cholesky(scatter)) @ x
        weights = data.weights / (_START_DF + (whitened * whitened).sum(-2))
        weighted = x * (weights / weights.sum(-1, keepdims=True))[..., None, :]
        shift = weighted.sum(-1) * is_free
        scatter = make_definite(weighted @ x.mT - _outer(shift), _LEAST_EIGENVALUE)
        x, center = x - shift[..., None], center + shift * unit
    if any(shape.scaling for shape in shapes_of(family).values()):
        # With z at another scale than the t law's, the first steps would send the shape astray.
        own_center = math.log(_START_DF / 2) - special.digamma(_START_DF / 2)
        unit = unit * math.exp((own_center - float(mixing_center(family))) / 2)
    return {"loc": center, "scatter": scatter * _outer(unit)}


def level_shares(data: Boxes, column: int) -> Vector:
    """The share of each level of an ordinal column, with a little added to every level."""
    level = data.lower[:, column]
    seen = np.isfinite(level)
    counts = np.bincount(level[seen].astype(int), data.weights[seen], data.cuts[column] + 1)
    counts = counts + 1e-9 * max(counts.sum(), 1e-300)
    return counts / counts.sum()


def marginal_thresholds(data: Boxes) -> Vector:
    columns = np.flatnonzero(data.cuts).tolist()
    return np.concatenate([special.ndtri(np.cumsum(level_shares(data, j))[:-1]) for j in columns])
