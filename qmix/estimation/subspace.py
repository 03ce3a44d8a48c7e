"""The whitened steps that a climb may take."""

import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg

from qmix.ecm.structure import Structured

Vectors = Float[np.ndarray, "... size"]
Basis = Float[np.ndarray, "size count"]

_RANK_TOLERANCE = 1e-9


def _unit(rows: Vectors) -> Vectors:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


class Subspace(NamedTuple):
    """An orthonormal basis of the steps that are ruled out or, if those are most, of the rest."""

    basis: Basis
    is_allowed: bool = False

    def project(self, vectors: Vectors) -> Vectors:
        along = (vectors @ self.basis) @ self.basis.T
        return along if self.is_allowed else vectors - along

    def without(self, directions: Vectors) -> "Subspace":
        """The steps here that are orthogonal to some directions."""
        if not len(directions):
            return self
        if not self.is_allowed:
            return Subspace(np.linalg.qr(np.concatenate([self.basis.T, _unit(directions)]).T)[0])
        _, values, right = np.linalg.svd(_unit(directions) @ self.basis)
        return Subspace(self.basis @ right[(values > _RANK_TOLERANCE).sum() :].T, True)

    def restrict(self, matrix: np.ndarray, filler: float) -> np.ndarray:
        """A symmetric matrix, or its diagonal, as one with the same eigenvalues on these steps.

        Any further eigenvalues are `filler`.
        """
        basis = self.basis
        if self.is_allowed:
            return (basis.T @ matrix if matrix.ndim == 2 else basis.T * matrix) @ basis
        matrix = matrix if matrix.ndim == 2 else np.diag(matrix)
        if not basis.size:
            return matrix
        return self.project(self.project(matrix).T) + filler * basis @ basis.T

    def eigen(self, matrix: np.ndarray) -> tuple[np.ndarray, Vectors]:
        """Eigenvalues on these steps, in rising order, and eigenvectors as rows."""
        large = 2 * np.abs(matrix).sum(-1).max() + 1
        values, vectors = np.linalg.eigh(self.restrict(matrix, large))
        if self.is_allowed:
            return values, vectors.T @ self.basis.T
        count = len(values) - self.basis.shape[1]
        return values[:count], vectors.T[:count]


class Tangent:
    """The whitened changes of a structured scatter's lower triangle.

    Attributes:
        resting: Marks the parameters that stay at their floor.
    """

    def __init__(self, structured: Structured, root: np.ndarray):
        self.structured, self.root = structured, root
        self.resting = structured.parameters <= structured.form.floor

    @functools.cached_property
    def _slopes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each parameter, the whitened change and the stretch of the held variances."""
        inverse, (i, j) = np.linalg.inv(self.root), np.tril_indices(len(self.root))
        tangents, stretches = map(np.asarray, self.structured.tangents())
        whitened = inverse @ tangents @ inverse.T
        return whitened[:, i, j] / np.where(i == j, math.sqrt(2), 1), stretches

    def _span(self, used: np.ndarray) -> tuple[Basis, np.ndarray]:
        """An orthonormal basis, and the change of the parameters along each of its vectors."""
        slopes, stretches = self._slopes
        size = np.linalg.norm(np.hstack([slopes, stretches]), axis=1)
        size = np.where(used & (size > 1e-12), size, np.inf)
        slopes, ruled_out = slopes.T / size, linalg.orth(stretches / size[:, None])
        slopes = slopes - slopes @ ruled_out @ ruled_out.T
        left, values, right = np.linalg.svd(slopes, full_matrices=False)
        rank = (values > _RANK_TOLERANCE).sum()
        return left[:, :rank], right[:rank] / values[:rank, None] / size

    @functools.cached_property
    def _whole(self) -> tuple[Basis, np.ndarray]:
        return self._span(np.ones_like(self.resting))

    @functools.cached_property
    def _free(self) -> tuple[Basis, np.ndarray]:
        return self._span(~self.resting) if self.resting.any() else self._whole

    @property
    def basis(self) -> Basis:
        return self._free[0]

    def along(self, score: np.ndarray) -> np.ndarray:
        """The part of a score that the form can follow. Its slope shows how the form bends."""
        return self._whole[0] @ (score @ self._whole[0])

    def release(self, score: np.ndarray) -> None:
        """Frees the resting parameters that the score pulls off their floor."""
        if self.resting.any():
            basis, changes = self._whole
            self.resting = self.resting & (
                (self._slopes[0] @ score <= 0) | (score @ basis @ changes <= 0)
            )
            self.__dict__.pop("_free", None)

    def _change(self, step: np.ndarray) -> np.ndarray:
        basis, changes = self._free
        return step @ basis @ changes

    def room(self, step: np.ndarray) -> float:
        """The share of a step that takes the first parameter to its floor, or 1."""
        gap, change = self.structured.parameters - self.structured.form.floor, self._change(step)
        hits = (gap > 0) & (gap + change < 0)
        return float(np.min(-gap[hits] / change[hits] * (1 + 1e-9), initial=1))

    def moved(self, step: np.ndarray) -> Structured:
        structured = self.structured
        parameters = np.maximum(structured.parameters + self._change(step), structured.form.floor)
        return structured._replace(parameters=parameters)
