"""The one form that all data take."""

from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from qmix.data.checks import check_bounds, check_names, check_weights, refuse_entries
from qmix.special.arrays import (
    Numbers,
    as_array,
    is_complex,
    is_traced,
    namespace,
    real_and_imaginary,
    replaced,
)

Kind = Literal["exact", "gaps", "cells"]


def as_table(values: Any, what: str) -> Numbers:
    try:
        array = as_array(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The {what} must be a rectangular array of numbers: {error}") from None
    if array.ndim not in (1, 2, 3):
        raise ValueError(f"The {what} must have shape (rows, dim), not {array.shape}.")
    return array[:, None] if array.ndim == 1 else array


def as_real_table(values: Any, what: str, split: bool) -> Numbers:
    """With `split`, the real parts of all columns and then their imaginary parts."""
    if not split:
        return as_table(values, what)
    parts = [as_table(part, what) for part in real_and_imaginary(values)]
    return namespace(parts).concatenate(parts, -1)


def kind_of(is_exact: np.ndarray, missing: np.ndarray) -> Kind:
    return "exact" if is_exact.all() else "gaps" if (is_exact | missing).all() else "cells"


class Boxes(eqx.Module):
    """Rows of values, each known to lie in [lower, upper).

    Equal bounds are an exact value. (-inf, inf), or NaN in both, is a missing one.

    Args:
        lower, upper: Shape (rows, dim). A 1-D array is one column. Complex bounds are the
            corners of a rectangle, and give 2 dim columns: the real parts, then the imaginary.
        weights: How many times each row was seen.
        names: The columns' names, for messages and tables.

    Attributes:
        width, is_exact: Recorded here, so that rounding to float32 never makes a cell a point.
        levels: For each column, its labels in order if it is ordinal, or None. The bounds of an
            ordinal entry are its level's index and that plus one.
        kind: "exact" and "gaps" (exact or missing) need no box integral; "cells" do.
        is_complex: Whether the columns are real and imaginary parts, to be fitted as circular.
    """

    lower: Numbers
    upper: Numbers
    width: Numbers
    is_exact: Numbers
    weights: Numbers
    covariates: Numbers | None
    names: tuple[str, ...] | None = eqx.field(static=True)
    covariate_names: tuple[str, ...] | None = eqx.field(static=True)
    levels: tuple[tuple | None, ...] = eqx.field(static=True)
    kind: Kind = eqx.field(static=True)
    is_complex: bool = eqx.field(static=True)

    # Equinox wraps each method call in a new module, which would be a fifth of a small fit.
    __getattribute__ = object.__getattribute__

    def __init__(
        self,
        lower: ArrayLike | Sequence,
        upper: ArrayLike | Sequence,
        weights: ArrayLike | Sequence | None = None,
        *,
        names: Sequence[str] | None = None,
    ):
        self.is_complex = is_complex(lower) or is_complex(upper)
        low = as_real_table(lower, "lower bounds", self.is_complex)
        high = as_real_table(upper, "upper bounds", self.is_complex)
        if low.shape != high.shape:
            raise ValueError(f"lower has shape {low.shape} but upper has shape {high.shape}.")
        if low.size == 0:
            raise ValueError(f"The data have no rows or no columns: their shape is {low.shape}.")
        self.names = check_names(names, low.shape[-1] // (1 + self.is_complex))
        if self.is_complex:
            given = self.names or range(low.shape[-1] // 2)
            self.names = tuple(f"{part} {name}" for part in ("Re", "Im") for name in given)
        self.kind = "cells"
        if not is_traced(low, high):
            a, b = np.asarray(low), np.asarray(high)
            check_bounds(a, b, self.names)
            self.kind = kind_of(a == b, ~np.isfinite(a) & ~np.isfinite(b))
        xp = namespace(low, high)
        self.lower = xp.where(xp.isnan(low), -np.inf, low)
        self.upper = xp.where(xp.isnan(high), np.inf, high)
        self.width = self.upper - self.lower
        self.is_exact = self.lower == self.upper

        rows = low.shape[:-1]
        self.weights = xp.ones(rows, low.dtype) if weights is None else as_array(weights)
        if self.weights.shape != rows:
            raise ValueError(
                f"There are {rows[-1]} rows, but weights has shape {self.weights.shape}."
            )
        if not is_traced(self.weights):
            check_weights(np.asarray(self.weights))
        self.covariates = self.covariate_names = None
        self.levels = (None,) * low.shape[-1]

    @staticmethod
    def exact(
        x: ArrayLike | Sequence,
        weights: ArrayLike | Sequence | None = None,
        *,
        names: Sequence[str] | None = None,
    ) -> "Boxes":
        """Values seen exactly. NaN is missing."""
        boxes = Boxes(x, x, weights, names=names)
        return boxes.replace(kind="gaps") if boxes.kind == "cells" else boxes

    @staticmethod
    def rounded(
        x: ArrayLike | Sequence,
        step: ArrayLike | Sequence,
        weights: ArrayLike | Sequence | None = None,
        *,
        names: Sequence[str] | None = None,
    ) -> "Boxes":
        """Values rounded to the nearest `step`, which may differ by column or entry."""
        if is_complex(x):
            parts = (Boxes.rounded(part, step) for part in real_and_imaginary(x))
            return join_parts(*parts, weights=weights, names=names)
        values, size = as_table(x, "values"), as_array(step)
        if np.ndim(x) == 1 and size.ndim == 1:  # pyright: ignore[reportArgumentType]
            size = size[:, None]
        if size.ndim and size.shape[-1] not in (1, values.shape[-1]):
            raise ValueError(
                f"There are {values.shape[-1]} columns, but step has shape {size.shape}."
            )
        if not is_traced(size) and not np.all(np.isfinite(size) & (np.asarray(size) > 0)):
            raise ValueError(f"The rounding step must be positive and finite, not {step}.")
        boxes = Boxes(values - size / 2, values + size / 2, weights, names=names)
        xp = namespace(boxes)
        return boxes.replace(
            width=xp.where(xp.isinf(boxes.width), np.inf, size).astype(boxes.width.dtype),
            is_exact=xp.zeros_like(boxes.is_exact),
            kind="cells",
        )

    def with_covariates(self, x: Any, names: Sequence[str] | None = None) -> "Boxes":
        """The same rows with covariates, shape (rows, count). Leave out the intercept."""
        names = getattr(x, "columns", None) if names is None else names
        covariates = as_table(x, "covariates")
        if covariates.shape[:-1] != self.weights.shape:
            raise ValueError(
                f"There are {self.rows} rows, but the covariates have shape {covariates.shape}."
            )
        labels = check_names(names, covariates.shape[-1])
        if not is_traced(covariates):
            bad = ~np.isfinite(np.asarray(covariates))
            refuse_entries(bad, "a covariate is missing or infinite", labels)
        return self.replace(covariates=covariates, covariate_names=labels)

    @property
    def rows(self) -> int:
        return self.lower.shape[-2]

    @property
    def dim(self) -> int:
        return self.lower.shape[-1]

    @property
    def is_missing(self) -> Numbers:
        return (self.lower == -np.inf) & (self.upper == np.inf)

    @property
    def is_ordinal(self) -> np.ndarray:
        """For each column."""
        return np.array([labels is not None for labels in self.levels])

    @property
    def cuts(self) -> tuple[int, ...]:
        """The number of unknown thresholds in each column."""
        return tuple(max(len(labels) - 1, 0) if labels else 0 for labels in self.levels)

    def replace(self, **changes: Any) -> "Boxes":
        """A copy with some attributes changed, unchecked."""
        return replaced(self, changes)

    def take(self, rows: Any) -> "Boxes":
        """The rows at some indices, or in a slice."""
        if isinstance(rows, np.ndarray) and rows.dtype.kind == "i" and namespace(self) is np:
            return jax.tree.map(lambda leaf: leaf.take(rows, 0), self)  # faster than indexing
        return jax.tree.map(lambda leaf: leaf[rows], self)

    def select(self, columns: Sequence[int]) -> "Boxes":
        """The columns at some indices."""
        index = np.asarray(columns, int)
        return self.replace(
            lower=self.lower[:, index],
            upper=self.upper[:, index],
            width=self.width[:, index],
            is_exact=self.is_exact[:, index],
            names=self.names and tuple(self.names[j] for j in columns),
            levels=tuple(self.levels[j] for j in columns),
            is_complex=False,
        )


def as_complex(real: Numbers, imaginary: Numbers) -> Numbers:
    """Without real + 1j * imaginary, which turns an infinite part into NaN."""
    if namespace(real, imaginary) is not np:
        return lax.complex(*jnp.asarray([real, imaginary], jnp.result_type(real, imaginary, float)))
    joined = np.asarray(real).astype(np.result_type(real, imaginary, 1j))
    joined.imag = imaginary
    return joined


def join_parts(
    real: Boxes, imaginary: Boxes, *, weights: Any, names: Sequence[str] | None
) -> Boxes:
    """Complex boxes, from those of the two parts."""
    corners = (
        as_complex(getattr(real, side), getattr(imaginary, side)) for side in ("lower", "upper")
    )
    xp = namespace(real, imaginary)
    recorded = {
        name: xp.concatenate([getattr(real, name), getattr(imaginary, name)], -1)
        for name in ("width", "is_exact")
    }
    return Boxes(*corners, weights=weights, names=names).replace(kind=real.kind, **recorded)


def checked_data(data: Any, covariates: Any = None) -> Boxes:
    """One table of boxes, with covariates attached if there are any."""
    if not isinstance(data, Boxes):
        raise ValueError(
            "The data must be qmix.Boxes. For exact values use Boxes.exact(x), and for a file "
            "qmix.read or qmix.Stream."
        )
    if data.lower.ndim != 2:
        raise ValueError(
            f"The data must have shape (rows, dim), not {data.lower.shape}. "
            "For many problems use fit_batch."
        )
    return data if covariates is None else data.with_covariates(covariates)
