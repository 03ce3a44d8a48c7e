"""The measurement matrix, however it was given, with centred columns of unit mean square."""

import abc
import functools
from collections.abc import Callable
from typing import Any, final

import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO, JAXSparse
from jaxtyping import Float
from scipy import sparse

from qmix.data.checks import refuse_entries
from qmix.special.arrays import Numbers, as_array

Rows = Float[np.ndarray, " rows"]
Columns = Float[np.ndarray, " columns"]
Pair = tuple[Callable, Callable]

MAX_COLUMNS = 2**24
_PROBES = 48
_BLOCK_ENTRIES = 2**15  # stays in the cache between two operations
_WRITTEN_OUT_SIDE = 128
_CONSTANT = 1e-12
_NOT_FINITE = "the matrix's entry is missing or infinite"
_COMPLEX = "Complex matrices are not supported: stack real and imaginary parts."


def as_pair(matrix: Any) -> Pair | None:
    """The functions x -> A x and y -> A' y, if that is how the matrix was given."""
    if hasattr(matrix, "matvec") and hasattr(matrix, "rmatvec"):
        return matrix.matvec, matrix.rmatvec
    if isinstance(matrix, tuple | list) and len(matrix) == 2 and all(map(callable, matrix)):
        return matrix[0], matrix[1]
    if callable(matrix):
        raise ValueError("Give a transform as a pair of functions: (x -> A x, y -> A' y).")
    return None


def _check_shape(shape: tuple[int, ...], rows: int) -> None:
    if len(shape) != 2 or shape[0] != rows or not shape[1]:
        raise ValueError(
            f"There are {rows} measurements, so the matrix must have shape ({rows}, columns) "
            f"with at least one column, not {shape}."
        )
    if shape[1] > MAX_COLUMNS:
        raise ValueError(f"The matrix has {shape[1]:,} columns, and the limit is {MAX_COLUMNS:,}.")


def _as_numbers(matrix: Any) -> Numbers:
    try:
        return as_array(matrix)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The matrix must be a rectangular array of reals: {error}") from None


class Matrix(abc.ABC):
    """A matrix on the host. Columns that the measurements say nothing about are left out.

    Attributes:
        share: Each row's share of the weight.
        mean: The mean that was taken from each column, those left out included.
        live: The indices of the columns kept.
        scale: What each of those was divided by.
    """

    def __init__(self, share: Rows, mean: Columns, scale: Columns, constant: float = _CONSTANT):
        self.share, self.mean = share, mean
        self.live = np.flatnonzero(scale > constant * np.abs(mean))
        self.scale = scale[self.live]
        self.shape = len(share), len(self.live)
        if not len(self.live):
            raise ValueError("Every column of the matrix is zero or constant.")

    @abc.abstractmethod
    def _centred(self, x: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def _centred_adjoint(self, y: np.ndarray) -> np.ndarray: ...

    @functools.cached_property
    def row_sizes(self) -> Rows:
        """The mean square of each row."""
        sizes = _probed(self.times, self.shape[1], np.random.default_rng(1))
        return sizes / (self.share @ sizes)

    def squares_times(self, x: Columns) -> Rows:
        """The product with the squared entries, taken as even in each row unless they are known."""
        return self.row_sizes * x.sum()

    def squares_adjoint(self, y: Rows) -> Columns:
        return np.full(self.shape[1], y @ self.row_sizes)

    def expand(self, x: np.ndarray, power: int = 1) -> np.ndarray:
        """Coefficients of the columns as given. The last axis runs over columns."""
        full = np.zeros((*x.shape[:-1], len(self.mean)))
        full[..., self.live] = x / self.scale**power
        return full

    def times(self, x: np.ndarray) -> np.ndarray:
        """A x, for one vector or for each row of a stack."""
        return self._centred(self.expand(x))

    def adjoint(self, y: np.ndarray) -> np.ndarray:
        return self._centred_adjoint(y)[..., self.live] / self.scale

    def written_out(self) -> Float[np.ndarray, "rows columns"]:
        rows, columns = self.shape
        return self.adjoint(np.eye(rows)) if rows < columns else self.times(np.eye(columns)).T


@final
class _Dense(Matrix):
    def __init__(self, values: np.ndarray, share: Rows, center: bool, dtype: type):
        rows, columns = values.shape
        self.entries, self.unit = np.empty(values.shape, dtype), np.ones(columns)
        size = max(_BLOCK_ENTRIES // columns, 1)
        self.blocks = [slice(first, first + size) for first in range(0, rows, size)]
        variance, short = np.zeros(columns), share.astype(dtype)
        with np.errstate(all="ignore"):
            mean = share @ values if center else np.zeros(columns)
            for block in self.blocks:
                self.entries[block] = values[block] - mean
                variance += short[block] @ np.square(self.entries[block])
            # Columns whose squares leave the range of float32 are stored in a unit of their own.
            if (odd := ~((variance > 1e-20) & (variance < 1e20))).any():
                refuse_entries(~np.isfinite(values), _NOT_FINITE)
                part = values[:, odd] - mean[odd]
                self.unit[odd] = np.where(part.any(0), np.abs(part).max(0), 1)
                self.entries[:, odd] = part = part / self.unit[odd]
                variance[odd] = share @ part**2
        super().__init__(share, mean, np.sqrt(variance) * self.unit)
        self.variance = variance[self.live]

    @functools.cached_property
    def row_sizes(self) -> Rows:
        factors = self._widened(np.full(self.shape[1], 1 / self.shape[1]))
        sizes = [np.square(self.entries[block]) @ factors for block in self.blocks]
        return np.concatenate(sizes, dtype=float)

    @functools.cached_property
    def squares(self) -> np.ndarray | None:
        """None if, rows' and columns' sizes apart, they are as even as those of normal draws."""
        rows = np.flatnonzero(self.row_sizes)
        rows = np.random.default_rng(0).choice(rows, min(len(rows), 64), replace=False)
        sample = self.entries[rows][:, self.live] ** 2 / self.variance / self.row_sizes[rows, None]
        is_even = min(self.shape) >= 200 and (sample**2).mean() < 3.5
        return None if is_even else np.square(self.entries)

    def _widened(self, x: Columns) -> np.ndarray:
        return self.expand(x / self.variance, 0).astype(self.entries.dtype)

    def _centred(self, x: np.ndarray) -> np.ndarray:
        return ((x * self.unit).astype(self.entries.dtype) @ self.entries.T).astype(float)

    def _centred_adjoint(self, y: np.ndarray) -> np.ndarray:
        return y.astype(self.entries.dtype) @ self.entries * self.unit

    def squares_times(self, x: Columns) -> Rows:
        if self.squares is None:
            return super().squares_times(x)
        return (self.squares @ self._widened(x)).astype(float)

    def squares_adjoint(self, y: Rows) -> Columns:
        if self.squares is None:
            return super().squares_adjoint(y)
        return (y.astype(self.squares.dtype) @ self.squares)[self.live] / self.variance

    def written_out(self) -> Float[np.ndarray, "rows columns"]:
        return self.entries[:, self.live] / np.sqrt(self.variance)


@final
class _Sparse(Matrix):
    def __init__(self, values: Any, share: Rows, center: bool):
        self.entries = entries = sparse.csr_array(values, dtype=float, copy=True)
        entries.sum_duplicates()
        if (bad := np.flatnonzero(~np.isfinite(entries.data))).size:
            row, column = (index[bad[0]] for index in entries.tocoo().coords)
            raise ValueError(f"In row {row}, column {column}: {_NOT_FINITE}.")
        mean = share @ entries if center else np.zeros(values.shape[1])
        # The centred squares are these, plus the squared mean in every row.
        self.squares = entries.copy()
        self.squares.data *= entries.data - 2 * mean[entries.indices]
        scale = np.sqrt(np.maximum(share @ self.squares + mean**2, 0))
        super().__init__(share, mean, scale, constant=1e-6)

    def _centred(self, x: np.ndarray) -> np.ndarray:
        return (self.entries @ x.T - x @ self.mean).T

    def _centred_adjoint(self, y: np.ndarray) -> np.ndarray:
        return y @ self.entries - y.sum(-1, keepdims=True) * self.mean

    def squares_times(self, x: Columns) -> Rows:
        full = self.expand(x, 2)
        return np.maximum(self.squares @ full + self.mean**2 @ full, 0)

    def squares_adjoint(self, y: Rows) -> Columns:
        return (y @ self.squares + y.sum() * self.mean**2)[self.live] / self.scale**2


def _applied(function: Callable, x: np.ndarray, size: int | None) -> np.ndarray:
    if x.ndim == 2:
        return np.stack([_applied(function, row, size) for row in x])
    y = np.asarray(function(x.copy()))
    if np.iscomplexobj(y):
        raise ValueError(_COMPLEX)
    if y.shape != (size or y.size,):
        raise ValueError(
            f"A function of the matrix's pair gave shape {y.shape}, not ({size or 'columns'},)."
        )
    if not np.isfinite(y).all():
        raise ValueError("A function of the matrix's pair gave a value that is not finite.")
    return y.astype(float)


def _probed(product: Callable, size: int, rng: np.random.Generator) -> np.ndarray:
    """The mean square of a product with random signs, less the spread that the probes add."""
    squares = np.asarray(sum(product(rng.choice([-1.0, 1.0], size)) ** 2 for _ in range(_PROBES)))
    seen = squares > 1e-24 * squares.max()
    if seen.any():
        logs = np.log(squares[seen] / _PROBES)
        trust = 1 - 2.3 / _PROBES / max(logs.var(), 2.3 / _PROBES)
        squares[seen] = np.exp(logs.mean() + trust * (logs - logs.mean()) + 1 / _PROBES)
    return squares * seen


@final
class _Transform(Matrix):
    def __init__(self, pair: Pair, share: Rows, mean: Columns):
        self.pair, self.mean, rng = pair, mean, np.random.default_rng(0)
        root = np.sqrt(share)
        squares = _probed(lambda y: self._centred_adjoint(root * y), len(share), rng)
        super().__init__(share, mean, np.sqrt(squares), constant=1e-6)

    def _centred(self, x: np.ndarray) -> np.ndarray:
        return _applied(self.pair[0], x, len(self.share)) - (x @ self.mean)[..., None]

    def _centred_adjoint(self, y: np.ndarray) -> np.ndarray:
        return _applied(self.pair[1], y, len(self.mean)) - y.sum(-1, keepdims=True) * self.mean


def _from_pair(pair: Pair, share: Rows, center: bool, dtype: type) -> Matrix:
    forward, backward = pair
    rows, rng = len(share), np.random.default_rng(0)
    mean = _applied(backward, share, None)
    columns = len(mean)
    _check_shape((rows, columns), rows)
    x, y = rng.standard_normal(columns), rng.standard_normal(rows)
    image, back = _applied(forward, x, rows), _applied(backward, y, columns)
    if abs(image @ y - x @ back) > 1e-3 * (np.linalg.norm(image) + np.linalg.norm(back)):
        raise ValueError(
            f"The second function is not the transpose of the first: y . A x is {image @ y:.6g}, "
            f"but x . A' y is {x @ back:.6g}. Check the normalisation of an inverse transform."
        )
    if columns <= _WRITTEN_OUT_SIDE:
        return _Dense(_applied(forward, np.eye(columns), rows).T, share, center, dtype)
    if rows <= _WRITTEN_OUT_SIDE:
        return _Dense(_applied(backward, np.eye(rows), columns), share, center, dtype)
    return _Transform(pair, share, mean * center)


def host_matrix(matrix: Any, share: Rows, center: bool, dtype: type) -> Matrix:
    """Checks a matrix. A dense one is kept in `dtype`."""
    if pair := as_pair(matrix):
        return _from_pair(pair, share, center, dtype)
    if isinstance(matrix, JAXSparse):
        given: Any = matrix if isinstance(matrix, BCOO) else matrix.to_bcoo()  # pyright: ignore
        index = np.asarray(given.indices)
        stored = (index < given.shape).all(1)  # JAX pads with indices out of range
        matrix = sparse.coo_array((np.asarray(given.data)[stored], index[stored].T), given.shape)
    if sparse.issparse(matrix):
        _check_shape(matrix.shape, len(share))
        if np.iscomplexobj(matrix):
            raise ValueError(_COMPLEX)
        return _Sparse(matrix, share, center)
    values = np.asarray(_as_numbers(matrix))
    _check_shape(values.shape, len(share))
    return _Dense(values, share, center, dtype)


@final
class TracedMatrix:
    """The part of `Matrix` that the L1 fit needs, in JAX. Only dense columns are rescaled."""

    def __init__(self, matrix: Any, share: Numbers, center: bool):
        pair, dtype = as_pair(matrix), share.dtype
        if sparse.issparse(matrix):
            matrix = BCOO.from_scipy_sparse(matrix)
        if pair is None and not isinstance(matrix, JAXSparse):
            matrix = jnp.asarray(_as_numbers(matrix), dtype)
        if pair is None:
            _check_shape(matrix.shape, len(share))
        self.pair = pair or (lambda x: matrix @ x, lambda y: y @ matrix)
        self.mean = self.pair[1](share).astype(dtype) * center
        self.scale = jnp.ones_like(self.mean)
        if isinstance(matrix, jnp.ndarray):
            variance = share @ (matrix - self.mean) ** 2
            self.scale = jnp.where(variance > 1e-10 * self.mean**2, jnp.sqrt(variance), 1)
        self.shape = len(share), len(self.mean)

    def expand(self, x: Numbers) -> Numbers:
        return x / self.scale

    def times(self, x: Numbers) -> Numbers:
        return self.pair[0](self.expand(x)).astype(x.dtype) - self.mean @ self.expand(x)

    def adjoint(self, y: Numbers) -> Numbers:
        return (self.pair[1](y).astype(y.dtype) - y.sum() * self.mean) / self.scale
