"""From a model and boxes in the user's units to what the kernels take."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qmix.data.boxes import Boxes
from qmix.integrate.law import Cells, Law, Mixing
from qmix.special.arrays import Numbers, is_traced, namespace
from qmix.special.sums import full_precision

MAX_DIM = 128


class Standard(NamedTuple):
    """A model as a `Law`, and the location, scale and thresholds that lead to its units."""

    law: Law
    loc: Numbers
    scale: Numbers
    coef: Numbers | None
    thresholds: Numbers | None
    """Those of all ordinal columns, end to end."""


class Model(Protocol):
    def standardized(self) -> Standard: ...


def check_dim(dim: int) -> None:
    if dim > MAX_DIM:
        raise ValueError(
            f"The data have {dim} columns, and the limit on the dimension is {MAX_DIM}. "
            "Each row must be one observation."
        )


def make_standard(values: dict[str, Numbers], mixing: Mixing) -> Standard:
    """From a model's fields by name. NumPy stays NumPy, and leading axes count problems."""
    scatter, skew = values["scatter"], values.get("skew")
    xp = namespace(scatter)
    scale = xp.sqrt(xp.diagonal(scatter, axis1=-2, axis2=-1))
    chol = xp.linalg.cholesky(scatter / scale[..., None, :] / scale[..., None])
    law = Law(chol, None if skew is None else skew / scale, mixing)
    return Standard(law, values["loc"], scale, values.get("coef"), values.get("thresholds"))


def check_match(standard: Standard, data: Boxes) -> None:
    def count(values: Numbers | None, axis: int) -> int:
        return 0 if values is None else values.shape[axis]

    check_dim(data.dim)
    if standard.scale.ndim != 1:
        raise ValueError("The model is a stack of many. Take one, or use it under jax.vmap.")
    for what, in_model, in_data in (
        ("columns", len(standard.scale), data.dim),
        ("covariates", count(standard.coef, 0), count(data.covariates, 1)),
        ("thresholds", count(standard.thresholds, 0), sum(data.cuts)),
        ("rows", len(standard.loc) if standard.loc.ndim == 2 else data.rows, data.rows),
    ):
        if in_model != in_data:
            raise ValueError(f"The model has {in_model} {what}, but the data have {in_data}.")


def threshold_places(cuts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """For each threshold, its column and its index within that column."""
    if not any(cuts):
        return np.zeros(0, int), np.zeros(0, int)
    columns = np.repeat(np.arange(len(cuts)), cuts)
    return columns, np.arange(len(columns)) - (np.cumsum(cuts) - cuts)[columns]


def latent_bounds(data: Boxes, thresholds: Numbers | None) -> tuple[Numbers, Numbers, Numbers]:
    """Lower bounds, upper bounds and widths, with ordinal levels replaced by their cells."""
    ordinal, width = data.is_ordinal, data.width
    if is_traced(data.lower, data.upper):
        # The recorded width is the more exact value, but derivatives belong to the bounds.
        span = jnp.where(jnp.isinf(width), 0, data.upper - data.lower)
        width = lax.stop_gradient(width) + (span - lax.stop_gradient(span))
    if not ordinal.any():
        return data.lower, data.upper, width
    xp = namespace(data, thresholds)
    cuts = np.array(data.cuts, np.int32)
    padding = xp.zeros(1, data.lower.dtype)
    table = padding if thresholds is None else xp.concatenate([padding, thresholds])

    def edge(level: Numbers) -> Numbers:
        value = table[np.cumsum(cuts) - cuts + xp.clip(level, 0, cuts).astype(np.int32)]
        value = xp.where(level < 1, -np.inf, xp.where(level > cuts, np.inf, value))
        return xp.where(ordinal, value, level)

    lower, upper = edge(data.lower), edge(data.upper)
    return lower, upper, xp.where(ordinal, upper - lower, width)


def location(standard: Standard, data: Boxes) -> Numbers:
    if standard.coef is None:
        return standard.loc
    with full_precision():
        return standard.loc + data.covariates @ standard.coef


def cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def working_dtype(standard: Standard, data: Boxes) -> Any:
    return jnp.result_type(standard.loc, standard.scale, data.lower)


def to_cells(standard: Standard, data: Boxes, dtype: Any) -> tuple[Cells, Numbers]:
    """The cells, and what the change of units adds to each row's log mass.

    Centring and scaling come before the cast, so NumPy float64 loses nothing on the way.
    """
    lower, upper, width = latent_bounds(data, standard.thresholds)
    center, scale = location(standard, data), standard.scale

    def rescale(values: Numbers) -> Numbers:
        xp = namespace(values, scale)
        is_open = xp.isinf(values)  # kept out of the division, whose gradient would be NaN
        return xp.where(is_open, values, xp.where(is_open, 0, values) / scale)

    width = rescale(width)
    width = namespace(width, data.is_exact).where(data.is_exact, 1, width)
    with np.errstate(over="ignore"):
        arrays = [
            jnp.asarray(a.T, dtype)
            for a in (rescale(lower - center), rescale(upper - center), width)
        ]
    log_jacobian = -(data.is_exact * namespace(scale).log(scale)).sum(1)
    return Cells(*arrays, jnp.asarray(data.is_exact.T)), log_jacobian  # pyright: ignore


def split_thresholds(thresholds: Numbers | None, cuts: Sequence[int]) -> list[Numbers]:
    joined = np.zeros(0) if thresholds is None else thresholds
    return [joined[end - count : end] for end, count in zip(np.cumsum(cuts), cuts)]
