"""Normal priors for the rows of one side, learned by empirical Bayes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from qmix.models import sweep
from qmix.models.options import compiled

Table = Float[np.ndarray, "rows size size+1"]
"""Each row's gram with its moment as a last column; or its covariance with its mean."""
Features = Float[np.ndarray, "rows features"]
Rows = Float[np.ndarray, "rows size"]

_LANES = 256
_STEP = 0.7
"""The share taken of a Newton step whose Hessian is only block diagonal."""
_SLACK, _FADE = 5.0, 0.6
"""So many imaginary rows ask for that share of the variance: what the data ignore fades away."""

_solve = compiled(sweep.solve)


class Regression(NamedTuple):
    """A row is normal, with mean `features @ coef`."""

    coef: Float[np.ndarray, "features size"]
    covariance: Float[np.ndarray, "size size"]

    def posterior(self, table: Float[np.ndarray, "size size+1"], features: Features) -> Table:
        precision = np.linalg.inv(self.covariance)
        covariance = np.linalg.inv(table[:, :-1] + precision)
        mean = covariance @ (table[:, -1] + precision @ (features @ self.coef)[0])
        return np.c_[(covariance + covariance.T) / 2, mean]


def _posteriors(
    table: Table, basis: np.ndarray, mean: Rows, variance: Rows
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Means and covariances, when each row @ basis has independent normal entries."""
    rows, size, _ = table.shape
    outer = (basis.T[:, :, None] * basis.T[:, None]).reshape(size, -1).astype(np.float32)
    pull = (mean / variance) @ basis.T.astype(np.float32)
    is_worth_compiling = size > 4 and rows * size**2 > 100_000
    step = _LANES if is_worth_compiling else 32 * _LANES
    for start in range(0, rows, step):
        part = slice(start, start + step)
        gram = table[part, :, :-1] + (1 / variance[part] @ outer).reshape(-1, size, size)
        moment, count = table[part, :, -1] + pull[part], len(gram)
        if is_worth_compiling:
            if count < step:
                gram, moment = (np.resize(a, (step, *a.shape[1:])) for a in (gram, moment))
            solved = _solve(sweep.Equations(gram, moment))[0]
            yield part, *(np.asarray(a)[:count] for a in solved)  # pyright: ignore
        else:
            covariance = np.linalg.inv(gram)
            yield part, (covariance @ moment[:, :, None])[:, :, 0], covariance


def _store(table: Table, posteriors: Iterator) -> None:
    for part, mean, covariance in posteriors:
        table[part, :, :-1], table[part, :, -1] = covariance, mean


def solve_ridge(table: Table, ridge: float) -> None:
    """Replaces each row's equations by their solution, which is taken as certain."""
    zero = np.zeros_like(table[:, :, -1])
    _store(table, _posteriors(table, np.eye(table.shape[1]), zero, zero + 1 / ridge))
    table[:, :, :-1] = 0


class Prior:
    """A `Regression` that is being learned, with a ridge for each feature, learned too."""

    def __init__(self, features: Features, variances: np.ndarray, *, centered: bool = False):
        """With `centered`, all entries but the last have no intercept."""
        self.features, self.start_variances, self.centered = features, variances, centered
        self.coef = np.zeros((features.shape[1], len(variances)))
        self.covariance = np.diag(variances)
        self.uncertainty = self.covariance
        self.ridges = np.full(features.shape[1], 30.0)

    @property
    def regression(self) -> Regression:
        return Regression(self.coef, self.covariance)

    def learn(self, table: Table) -> None:
        """Takes one step on the prior, and replaces each row's equations by its posterior."""
        features, size = self.features, table.shape[1]
        # Here the prior is white, and the average posterior nearly diagonal.
        basis = linalg.eigh(self.uncertainty, self.covariance)[1]
        back, coef = basis.T @ self.covariance, self.coef @ basis
        mean = features @ coef.astype(np.float32)
        score, information = np.empty_like(mean), np.empty_like(mean)
        outer = (basis[:, None] * basis).reshape(-1, size).astype(np.float32)
        for part, center, covariance in _posteriors(table, basis, mean, np.ones_like(mean)):
            score[part] = center @ basis.astype(np.float32) - mean[part]
            information[part] = np.clip(1 - covariance.reshape(len(center), -1) @ outer, 1e-6, 1)

        ridges = np.tile(self.ridges, (size, 1))
        ridges[:, 0] = 1e12 if self.centered else 0.1 * back**2 @ (1 / self.start_variances)
        hessians = [(features.T * w) @ features + np.diag(r) for w, r in zip(information.T, ridges)]
        inverses = np.linalg.inv(hessians)
        gradient = score.T @ features - ridges * coef.T
        step = _STEP * np.einsum("kfg,kg->fk", inverses, gradient)
        if self.centered:  # other intercepts would only trade places with the other side's biases
            last = basis[-1]
            step[0] = _STEP * last * (score.sum(0) @ last) / ((information.sum(0) + 0.1) @ last**2)
        coef, move = coef + step, features @ step.astype(np.float32)
        score -= information * move

        # Each row gets the regression on the other rows. Without that, each side's prior would
        # amplify the noise in the other's.
        slopes, doubts = features[:, 1:], inverses[:, 1:, 1:].astype(np.float32)
        leverage = np.stack([np.einsum("rf,rf->r", slopes @ a, slopes) for a in doubts], 1)
        leverage /= np.maximum(1 - leverage * information, 0.05)
        _store(table, _posteriors(table, basis, mean + move - leverage * score, 1 + leverage))

        # MacKay's updates, much faster than EM where rows say little. Each side goes half way.
        used = 1 - ridges * np.einsum("kff->kf", inverses)
        self.ridges = (used.sum(0) + 1) / ((coef**2).sum(1) + 1e-3)
        expected = (information / (1 + leverage * information)).sum(0, float) + _SLACK
        found = score.T @ score + _FADE * _SLACK * np.eye(size)
        found /= np.sqrt(expected * expected[:, None])
        growth, axes = np.linalg.eigh(found)
        root = np.clip(growth, 0.1, 10)[:, None] ** 0.25 * axes.T @ back
        self.coef = coef @ back
        self.covariance = root.T @ root + np.diag(1e-4 * self.start_variances)
        self.uncertainty = table.mean(0)[:, :-1].astype(float)
