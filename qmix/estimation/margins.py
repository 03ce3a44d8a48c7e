"""Each column's observed and fitted cell shares, for checking a fit by eye."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple, final

import jax
import numpy as np

from qmix.data.boxes import Boxes
from qmix.data.merge import distinct_rows, merge_rows, thin
from qmix.estimation import predict
from qmix.estimation.result import Fit
from qmix.estimation.start import representative
from qmix.families.base import AbstractFamily, AbstractModel
from qmix.integrate.law import Law
from qmix.integrate.standard import Standard, check_match, latent_bounds

_MOST_CELLS = 48
_BINS = 12
_ROWS = 2048


class Margin(NamedTuple):
    labels: list[str]
    observed: np.ndarray
    fitted: np.ndarray


def _edges(lower: np.ndarray, upper: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The quantizer's own edges if it has few, and otherwise about even bins."""
    own = np.unique(np.concatenate([lower, upper]))
    own = own[np.isfinite(own)]
    if len(own) > 1:
        own = own[np.diff(own, prepend=-np.inf) > 1e-9 * np.ptp(own)]
    is_exact = lower == upper
    if len(own) <= 1 or (len(own) < _MOST_CELLS and not is_exact.any()):
        return own
    points = representative(lower, upper)
    least, most = np.quantile(points, [0.02, 0.98], weights=weights, method="inverted_cdf")
    even = np.linspace(least, most, _BINS + 1)
    if is_exact.any():
        return np.unique(even)
    return np.unique(own[np.minimum(np.searchsorted(own, even), len(own) - 1)])


def _bin_labels(edges: np.ndarray) -> list[str]:
    choices = ([f"{edge:.{digits}g}" for edge in edges] for digits in range(3, 18))
    marks = next(marks for marks in choices if len(set(marks)) == len(marks))
    between = [f"{a} to {b}" for a, b in itertools.pairwise(marks)]
    return [f"< {marks[0]}", *between, f"≥ {marks[-1]}"]


@final
class _Column(AbstractModel):
    """One column of a family, about its location. A hyperbolic law keeps its own lam."""

    family: AbstractFamily
    column: int

    def standardized(self) -> Standard:
        (_, skew, mixing), _, scale, _, _ = self.family.standardized()
        law = Law(np.ones((1, 1)), None if skew is None else skew[self.column, None], mixing)  # pyright: ignore
        return Standard(law, np.zeros(1), scale[self.column, None], None, None)


def _margin(fit: Fit, data: Boxes, column: int) -> Margin:
    data, labels = merge_rows(data.select([column])), fit.levels[column]
    cuts = fit.thresholds[column]
    if not data.rows or (labels and not len(cuts)):
        return Margin([], np.zeros(0), np.zeros(0))
    data = thin(data, _ROWS)
    lower, upper, _ = (side[:, 0] for side in latent_bounds(data, cuts))
    edges = cuts if labels else _edges(lower, upper, data.weights)
    starts, ends = np.append(-np.inf, edges), np.append(edges, np.inf)
    center = np.full((data.rows, 1), fit.model.loc[column])
    if data.covariates is not None:
        center += data.covariates @ fit.coef[:, column, None]

    def masses(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        cells = np.stack([low.ravel(), high.ravel()], 1)
        first, kinds = distinct_rows(cells)
        law = _Column(fit.model, column)
        log_mass = predict.log_masses(law, Boxes(*cells[first].T), jax.random.key(0), 1)
        return np.exp(log_mass)[kinds].reshape(low.shape)

    low, high = np.maximum(lower[:, None], starts), np.minimum(upper[:, None], ends)
    inside = (low < high) | (
        (lower == upper)[:, None] & (starts <= low) & (low < ends) & (low == high)
    )
    split = inside & (inside.sum(1, keepdims=True) > 1)
    share = inside * 1.0
    if split.any():
        share[split] = masses((low - center)[split], (high - center)[split]) + 1e-300
    weights = data.weights / data.weights.sum()
    return Margin(
        list(map(str, labels)) if labels else _bin_labels(edges),
        weights @ (share / share.sum(1, keepdims=True)),
        weights @ masses(starts - center, ends - center),
    )


def margins(fit: Fit, data: Boxes, columns: Iterable[int]) -> list[Margin]:
    """Fitted shares average over covariates. A cell that spans bins is shared out by the fit."""
    with fit.applied_to(data, None) as rows:
        check_match(fit.parameters.standardized(), rows)
        return [_margin(fit, rows, column) for column in columns]
