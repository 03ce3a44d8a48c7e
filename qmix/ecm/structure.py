"""Structured scatter: few parameters that give the matrix, and the CM-step within them.

The code runs in NumPy for `fit` and in JAX for `solve`. Complex columns are real parts followed
by imaginary ones, with the circular scatter [[A, -B], [B, A]].
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, final

import numpy as np
from jax import lax

from qmix.special.arrays import Numbers, namespace

LEAST_UNIQUENESS = 1e-6
_LARGEST_JACOBIAN = 4e7
_HALVINGS = 10


def to_hermitian(scatter: Numbers) -> Numbers:
    """E[x x^H] of a circular law, from the scatter of its real and imaginary parts."""
    half = scatter.shape[-1] // 2
    top, bottom = scatter[..., :half, :], scatter[..., half:, :]
    return top[..., :half] + bottom[..., half:] + 1j * (bottom[..., :half] - top[..., half:])


def _embed(real: Numbers, imaginary: Numbers) -> Numbers:
    xp = namespace(real)
    rows = [xp.concatenate(row, -1) for row in ([real, -imaginary], [imaginary, real])]
    return xp.concatenate(rows, -2)


def _frozen(value: Numbers) -> Numbers:
    return value if namespace(value) is np else lax.stop_gradient(value)


def _repeat(times: int, function: Callable[[Any], Any], value: Numbers) -> Numbers:
    if namespace(value) is np:
        return functools.reduce(lambda value, _: function(value), range(times), value)
    return lax.fori_loop(0, times, lambda _, value: function(value), value)


@dataclasses.dataclass(frozen=True)
class AbstractStructure(abc.ABC):
    @abc.abstractmethod
    def form(self, size: int, is_complex: bool) -> "Form":
        """For `size` columns, real or complex."""


@final
class Diagonal(AbstractStructure):
    """Uncorrelated columns."""

    def form(self, size: int, is_complex: bool) -> "Form":
        return _Diagonal(size, is_complex)


@final
class Toeplitz(AbstractStructure):
    """Each entry depends only on the lag between its columns, as for a stationary signal."""

    def form(self, size: int, is_complex: bool) -> "Form":
        return _Toeplitz(size, is_complex)


@final
@dataclasses.dataclass(frozen=True)
class Factor(AbstractStructure):
    """scatter = loadings loadings' + a positive diagonal, with `factors` columns of loadings."""

    factors: int

    def __post_init__(self) -> None:
        if not isinstance(self.factors, int | np.integer) or self.factors < 1:
            raise ValueError(f"Factor needs a whole number of factors, not {self.factors!r}.")

    def form(self, size: int, is_complex: bool) -> "Form":
        form = FactorForm(size, is_complex, int(self.factors))
        if self.factors >= size or form.count > _Full(size, is_complex).count:
            raise ValueError(
                f"{self.factors} factor(s) on {size} columns have more parameters than a full "
                "scatter, and cannot be identified. Use fewer factors, or no structure."
            )
        return form


def structure_named(name: str | None) -> AbstractStructure | None:
    """From "diagonal", "toeplitz" or "factor:K", as in the command line and in saved files."""
    if name is None:
        return None
    kind, _, factors = name.strip().lower().partition(":")
    if kind == "factor" and factors.strip().isdigit():
        return Factor(int(factors))
    if kind in ("diagonal", "toeplitz") and not factors:
        return Diagonal() if kind == "diagonal" else Toeplitz()
    raise ValueError(f"Unknown structure {name!r}. Use diagonal, toeplitz or factor:K.")


def structure_name(structure: AbstractStructure | None) -> str | None:
    if isinstance(structure, Factor):
        return f"factor:{structure.factors}"
    return structure and type(structure).__name__.lower()


def form_of(structure: AbstractStructure | None, dim: int, is_complex: bool) -> "Form | None":
    """None if the scatter is free."""
    size = dim // 2 if is_complex else dim
    if structure is None and not is_complex:
        return None
    if not isinstance(structure, AbstractStructure | None):
        raise ValueError(
            "structure must be qmix.Diagonal(), qmix.Factor(k) or qmix.Toeplitz(), "
            f"not {structure!r}."
        )
    form = structure.form(size, is_complex) if structure else _Full(size, is_complex)
    if form.count * dim * dim / 2 > _LARGEST_JACOBIAN:
        raise ValueError(f"{form.count} parameters are too many for a structure on {size} columns.")
    return form


@dataclasses.dataclass(frozen=True)
class Form(abc.ABC):
    """A structure on some columns. Its matrix is at most quadratic in its parameters."""

    size: int
    is_complex: bool

    @property
    @abc.abstractmethod
    def count(self) -> int:
        """How many parameters can be told apart."""

    @property
    @abc.abstractmethod
    def floor(self) -> np.ndarray:
        """The least value of each parameter."""

    @abc.abstractmethod
    def matrix(self, parameters: Numbers) -> Numbers:
        """Leading axes broadcast."""

    @abc.abstractmethod
    def guess(self, scatter: Numbers) -> Numbers:
        """Parameters of a positive definite matrix near this one."""

    @property
    def is_closed_form(self) -> bool:
        """Whether `guess` is already the CM-step."""
        return False

    @property
    def tied(self) -> np.ndarray:
        """Which pairs of real columns must have the same scale."""
        return np.tile(np.eye(self.size, dtype=bool), (1 + self.is_complex,) * 2)

    def all_tied(self, marked: Numbers) -> Numbers:
        """The marked columns that are tied to marked ones alone."""
        return ~(self.tied & ~marked[..., None, :]).any(-1)

    def count_given(self, held: np.ndarray) -> int:
        """The count, when some columns' variances are held."""
        return self.count - round(float((held / self.tied.sum(1)).sum()))


@dataclasses.dataclass(frozen=True)
class _Pattern(Form):
    """Entries with one label share a parameter. Variances come first; -1 is an entry of 0."""

    averages_exactly: ClassVar[bool] = True

    @abc.abstractmethod
    def label(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """For i >= j."""

    @functools.cached_property
    def _signed_labels(self) -> np.ndarray:
        """Counted from 1, so that they can carry a sign."""
        i, j = np.indices((self.size, self.size))
        real = self.label(np.maximum(i, j), np.minimum(i, j)) + 1
        imaginary = np.sign(i - j) * (real > 0) * (real + real.max() - np.diagonal(real).max())
        return _embed(real, imaginary) if self.is_complex else real

    @property
    def count(self) -> int:
        return int(self._signed_labels.max())

    @property
    def floor(self) -> np.ndarray:
        return np.full(self.count, -np.inf)

    @property
    def is_closed_form(self) -> bool:
        return self.averages_exactly

    @property
    def tied(self) -> np.ndarray:
        variances = np.diagonal(self._signed_labels)
        return variances == variances[:, None]

    def matrix(self, parameters: Numbers) -> Numbers:
        labels = self._signed_labels
        return parameters[..., np.abs(labels) - 1] * np.sign(labels).astype(parameters.dtype)

    def guess(self, scatter: Numbers) -> Numbers:
        xp, labels = namespace(scatter), self._signed_labels
        index, signed = np.abs(labels).ravel(), scatter * np.sign(labels).astype(scatter.dtype)
        sums = xp.bincount(index, signed.ravel(), **{} if xp is np else {"length": self.count + 1})
        means = sums[1:] / np.bincount(index)[1:].astype(scatter.dtype)
        if self.averages_exactly:
            return means
        # Lag averages need not be definite. Those of a definite Toeplitz matrix stay as they are.
        least = xp.linalg.eigvalsh(_frozen(self.matrix(means)))[0]
        lift = xp.where(least > 0, 0, xp.linalg.eigvalsh(_frozen(scatter))[0] - 1.5 * least)
        return means + lift * (np.arange(self.count) == 0)


class _Full(_Pattern):
    def label(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return np.where(i == j, i, self.size + i * (i - 1) // 2 + j)


class _Diagonal(_Pattern):
    def label(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return np.where(i == j, i, -1)


class _Toeplitz(_Pattern):
    averages_exactly = False

    def label(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return i - j


@dataclasses.dataclass(frozen=True)
class FactorForm(Form):
    """The parameters are the unique variances, then the loadings' real and imaginary parts."""

    factors: int

    @property
    def count(self) -> int:
        k = self.factors
        turns = k * k if self.is_complex else k * (k - 1) // 2
        return len(self.floor) - turns

    @property
    def floor(self) -> np.ndarray:
        loadings = self.size * self.factors * (1 + self.is_complex)
        return np.repeat([LEAST_UNIQUENESS, -np.inf], [self.size, loadings])

    def _parts(self, parameters: Numbers) -> tuple[Numbers, Numbers]:
        shape = (*parameters.shape[:-1], 1 + self.is_complex, self.size, self.factors)
        parts = parameters[..., self.size :].reshape(shape)
        return parameters[..., : self.size], namespace(parts).moveaxis(parts, -3, 0)

    def matrix(self, parameters: Numbers) -> Numbers:
        unique, parts = self._parts(parameters)
        loadings = _embed(*parts) if self.is_complex else parts[0]
        unique = namespace(unique).tile(unique, 1 + self.is_complex)
        return loadings @ loadings.mT + unique[..., None] * np.eye(unique.shape[-1], dtype=bool)

    def guess(self, scatter: Numbers) -> Numbers:
        xp, k = namespace(scatter), self.factors
        target = to_hermitian(scatter) / 2 if self.is_complex else scatter
        variances = xp.diagonal(target).real

        def loadings(unique: Numbers) -> Numbers:
            root = xp.sqrt(unique)
            values, vectors = xp.linalg.eigh(target / root / root[:, None])
            return root[:, None] * vectors[:, -k:] * xp.sqrt(xp.maximum(values[-k:] - 1, 0.01))

        def improved(unique: Numbers) -> Numbers:
            return xp.maximum(variances - (abs(loadings(unique)) ** 2).sum(1), unique / 4)

        unique = (1 - 0.5 * k / self.size) / xp.diagonal(xp.linalg.inv(target)).real
        unique = xp.maximum(_repeat(20, improved, unique), LEAST_UNIQUENESS)
        found = loadings(unique)
        parts = [found.real, found.imag] if self.is_complex else [found]
        return xp.concatenate([unique, *(part.ravel() for part in parts)])

    def standard_loadings(self, parameters: np.ndarray) -> np.ndarray:
        """Those of the correlation matrix, turned to their principal axes."""
        unique, parts = self._parts(parameters)
        loadings = parts[0] + 1j * parts[1] if self.is_complex else parts[0]
        loadings = loadings / np.sqrt(unique + (abs(loadings) ** 2).sum(1))[:, None]
        left, values, _ = np.linalg.svd(loadings, full_matrices=False)
        leading = left[abs(left).argmax(0), np.arange(self.factors)]
        return left * values * (abs(leading) / leading)


class Structured(NamedTuple):
    """A scatter within a form: its matrix times `scale`, with the `held` variances kept."""

    form: Form
    scale: Numbers
    held: np.ndarray
    parameters: Numbers

    @staticmethod
    def near(form: Form, scatter: Numbers, held: np.ndarray) -> "Structured":
        """The most likely one, given exact rows whose second moments are `scatter`."""
        xp = namespace(scatter)
        held_here = form.tied & held
        counted = np.where(held_here.any(1, keepdims=True), held_here, form.tied)
        shares = (counted / counted.sum(1, keepdims=True)).astype(scatter.dtype)
        scale = xp.sqrt(shares @ xp.diagonal(scatter))
        fixed = _frozen(scale)
        first = form.guess(_frozen(scatter) / fixed / fixed[:, None])
        found = Structured(form, fixed, np.asarray(held_here.any(1)), first)
        if not form.is_closed_form:
            found = found.towards(_frozen(scatter), 12)
        # Only this last step is differentiated. At its fixed point that gives the derivative.
        found = found._replace(scale=xp.where(found.held, scale, fixed))
        return found if xp is np and form.is_closed_form else found.towards(scatter, 1)

    def _normalised(self, matrix: Numbers) -> tuple[Numbers, Numbers]:
        xp = namespace(matrix)
        variances = xp.abs(xp.diagonal(matrix, axis1=-2, axis2=-1))
        factor = self.scale / xp.sqrt(xp.where(self.held & (variances > 0), variances, 1))
        return factor[..., None] * factor[..., None, :], variances

    def scatter_at(self, parameters: Numbers) -> Numbers:
        matrix = self.form.matrix(parameters)
        return matrix * self._normalised(matrix)[0]

    @property
    def scatter(self) -> Numbers:
        return self.scatter_at(self.parameters)

    def tangents(self) -> tuple[Numbers, Numbers]:
        """For each parameter, the scatter's derivative and how it stretches the held variances.

        `scatter` scales a stretch back, so steps must avoid it. Otherwise a loading runs off,
        where a unique variance should fall to its floor.
        """
        form, parameters = self.form, self.parameters
        xp, axes = namespace(parameters), np.eye(len(parameters), dtype=parameters.dtype)
        # The matrix is quadratic, so a central difference of any length is exact.
        slopes = (form.matrix(parameters + axes) - form.matrix(parameters - axes)) / 2
        matrix = form.matrix(parameters)
        factor, variances = self._normalised(matrix)
        growth = xp.where(self.held, xp.diagonal(slopes, axis1=1, axis2=2) / variances, 0)
        return (slopes - matrix * (growth[:, :, None] + growth[:, None]) / 2) * factor, growth

    def _scoring_step(self, target: Numbers) -> Numbers:
        """Fisher scoring on -log det(scatter) - tr(scatter^-1 target), halved until it gains."""
        xp, parameters = namespace(target), self.parameters
        eps, floor = np.finfo(parameters.dtype).eps, self.form.floor.astype(parameters.dtype)
        inverse = xp.linalg.inv(xp.linalg.cholesky(self.scatter))
        whitened = inverse @ target @ inverse.T
        tangents, stretches = self.tangents()
        tangents = (inverse @ tangents @ inverse.T).reshape(len(parameters), -1)
        score = tangents @ (whitened - xp.eye(len(target), dtype=target.dtype)).ravel()

        # What follows only sets the step's length and direction.
        tangents = xp.concatenate([tangents, stretches], 1)
        tangents, inverse, whitened = map(_frozen, (tangents, inverse, whitened))
        size = xp.linalg.norm(tangents, axis=1)
        is_free = (size > 1e3 * eps) & ((parameters > floor) | (score > 0))
        size = xp.where(is_free, size, np.inf)
        gram = tangents @ tangents.T / size / size[:, None]
        ridge = (eps**0.7 * np.eye(len(gram))).astype(gram.dtype)
        step = xp.linalg.solve(gram + ridge, score / size) / size
        lengths = np.append(0.5 ** np.arange(_HALVINGS), 0).astype(step.dtype)
        trials = xp.maximum(parameters + lengths[:, None] * step, floor)
        values, vectors = xp.linalg.eigh(inverse @ _frozen(self.scatter_at(trials)) @ inverse.T)
        spread, safe = (vectors * (whitened @ vectors)).sum(1), xp.where(values > 0, values, 1)
        losses = xp.where(values[:, 0] > 0, (xp.log(safe) + spread / safe).sum(1), np.inf)
        return trials[xp.argmax(losses <= losses[-1] * (1 + 100 * eps))]

    def towards(self, target: Numbers, steps: int) -> "Structured":
        """The CM-step: closer to the second moments `target`, in likelihood."""

        def step(parameters: Numbers) -> Numbers:
            return self._replace(parameters=parameters)._scoring_step(target)

        return self._replace(parameters=_repeat(steps, step, self.parameters))
