"""How precisely all the rest determines each entry of x, and each row of A x.

Given normal sites of precision `sites` on x and `weights` on A x, these are the variances of
expectation propagation: exact for a small matrix, and from the spectrum for any other.
"""

from collections.abc import Callable
from typing import NamedTuple, final

import numpy as np
from jaxtyping import Float
from scipy import linalg, optimize

from qmix.models.sparse.matrix import Columns, Matrix, Rows

_LANCZOS_STEPS = 20
_PROBED_ENTRIES = 1000
_RATIOS = np.geomspace(1e-4, 1e6, 200)


class Cavities(NamedTuple):
    """Attributes: `precondition` about inverts diag(sites) + A' diag(weights) A."""

    precision: Columns
    row_variance: Rows
    precondition: Callable[[Columns], Columns]


def _gauss_rule(diagonal: list, beside: list) -> tuple[np.ndarray, np.ndarray]:
    rules = [
        linalg.eigh_tridiagonal(a, b[1:-1])
        for a, b in zip(np.transpose(diagonal), np.transpose(beside))
    ]
    nodes = np.concatenate([values for values, _ in rules])
    return np.maximum(nodes, 1e-9), np.concatenate([v[0] ** 2 for _, v in rules]) / len(rules)


def _spectrum(product: Callable, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for the eigenvalues of a symmetric map, by Lanczos quadrature."""
    shape = int(np.clip(_PROBED_ENTRIES // size, 1, 16)), size
    vector = np.random.default_rng(0).choice([-1.0, 1.0], shape) / np.sqrt(size)
    previous, diagonal, beside, resolvent = vector, [], [np.zeros(len(vector))], np.inf
    while True:
        image = product(vector) - beside[-1][:, None] * previous
        diagonal.append((image * vector).sum(1))
        image -= diagonal[-1][:, None] * vector
        beside.append(np.linalg.norm(image, axis=1))
        previous, vector = vector, image / np.maximum(beside[-1], 1e-30)[:, None]
        nodes, mass = _gauss_rule(diagonal, beside)
        resolvent, before = mass @ (1 / (nodes + 0.1)), resolvent
        if abs(resolvent - before) < 0.015 * resolvent or len(diagonal) == min(
            _LANCZOS_STEPS, size
        ):
            return nodes, mass


@final
class Spectral:
    """The variances of approximate message passing, times one factor that the spectrum gives.

    The factor is 1 for independent entries, less for correlated columns and more for orthogonal
    ones. It depends on the degrees of freedom in use, and is tabulated against them.
    """

    def __init__(self, matrix: Matrix, counts: Rows):
        self.matrix, self.counts = matrix, counts
        rows, columns = matrix.shape
        sizes = matrix.squares_times(np.ones(columns)) / columns
        balance = matrix.share / np.maximum(sizes, 0.1)  # a long row carries no more bits
        root = np.sqrt(balance / (balance @ sizes))
        if columns <= rows:
            nodes, mass = _spectrum(lambda x: matrix.adjoint(root**2 * matrix.times(x)), columns)
        else:
            nodes, mass = _spectrum(lambda y: root * matrix.times(matrix.adjoint(root * y)), rows)
        gains = _RATIOS[:, None] * nodes
        seen = max(counts.sum(), np.count_nonzero(counts))
        freedom = min(rows, columns) * (gains / (1 + gains)) @ mass
        self.freedom = np.minimum(freedom, (1 - 1e-9) * min(seen, columns))
        factors = self.freedom / (_RATIOS * (columns - self.freedom) * (1 - self.freedom / seen))
        self.factors = np.minimum(factors, 9)

    @property
    def is_correlated(self) -> bool:
        return np.interp(self.freedom[-1] / 5, self.freedom, self.factors) < 0.75

    def __call__(self, sites: Columns, weights: Rows, curvature: Rows) -> Cavities:
        plain = self.matrix.squares_adjoint(self.counts * curvature)
        plain = np.maximum(plain, 1e-9 * plain.mean())
        index = np.arange(len(_RATIOS))

        def excess(at: float) -> float:
            precision = np.interp(at, index, self.factors) * plain
            return (precision / (precision + sites)).sum() - np.interp(at, index, self.freedom)

        first, last = 0, index[-1]
        if excess(first) > 0 > excess(last):
            at: float = optimize.brentq(excess, first, last, xtol=1e-2)  # pyright: ignore
        else:
            at = last if excess(last) >= 0 else first
        factor = np.interp(at, index, self.factors)
        row_variance = self.matrix.squares_times(factor / (factor * plain + sites))
        return Cavities(factor * plain, row_variance, lambda x: x / (sites + plain))


def _leverages(b: Float[np.ndarray, "rows columns"]) -> tuple[Columns, Rows, Callable]:
    """The diagonals of B'B (I + B'B)^-1 and B (I + B'B)^-1 B', and the solve with I + B'B."""
    if b.shape[0] < b.shape[1]:
        of_rows, of_columns, solve = _leverages(b.T)
        return of_columns, of_rows, lambda x: x - solve(b @ x) @ b
    gram = b.T @ b
    gram[np.diag_indices_from(gram)] += 1 + 1e-14 * gram.trace()
    chol = linalg.cholesky(gram, lower=True, check_finite=False)
    inverse = linalg.lapack.dtrtri(chol, lower=1)[0]  # pyright: ignore
    whitened = linalg.blas.dtrmm(1.0, inverse, b.T, lower=1)  # pyright: ignore
    of_columns, of_rows = (np.einsum("ij,ij->j", a, a) for a in (inverse, whitened))
    return 1 - of_columns, of_rows, lambda x: inverse @ x @ inverse


@final
class Exact:
    """Factors the normal approximation on its shorter side. Near copies then share an effect."""

    def __init__(self, matrix: Matrix, counts: Rows, center: bool):
        self.entries = matrix.written_out()
        self.counts, self.center = np.maximum(counts, 1e-12), center

    def __call__(self, sites: Columns, weights: Rows, curvature: Rows) -> Cavities:
        total, root = self.counts * weights, np.sqrt(sites)
        scaled = self.entries - self.center * total @ self.entries / total.sum()
        scaled *= np.sqrt(total)[:, None]
        scaled /= root
        of_columns, of_rows, solve = _leverages(scaled)
        of_columns = np.clip(of_columns, 1e-12, 1 - 1e-12)
        of_rows = np.clip(of_rows / self.counts, 0, 1 - 1e-6)
        return Cavities(
            sites * of_columns / (1 - of_columns),
            of_rows / (weights * (1 - of_rows)),
            lambda x: solve(x / root) / root,
        )
