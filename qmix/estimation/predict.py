"""Applying a fitted model to rows: masses, imputations, level probabilities and draws."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from qmix.data.boxes import Boxes
from qmix.data.checks import column_label, refuse_entries
from qmix.families.base import AbstractModel
from qmix.families.parameters import Parameters
from qmix.integrate.conditional import box_draw, missing_distribution
from qmix.integrate.cubature import Effort
from qmix.integrate.rows import Plan, enter, integrate, map_rows, plan_cells
from qmix.integrate.standard import latent_bounds, location

Table = Float[np.ndarray, "rows dim"]

_DRAW_POINTS = 64


@dataclasses.dataclass(frozen=True)
class Imputation:
    """Each entry's conditional mean and standard deviation. Unpacks as `mean, std`."""

    mean: Table
    std: Table
    names: tuple[str, ...] | None

    def __iter__(self) -> Iterator[Table]:
        return iter((self.mean, self.std))


def _positions(
    wanted: Sequence[str] | None, given: Sequence[str] | None, what: str
) -> list[int] | None:
    if wanted is None or given is None or wanted == given:
        return None
    if absent := [name for name in wanted if name not in given]:
        raise ValueError(f"The fit has the {what} {absent[0]!r}, but the data have {list(given)}.")
    return [given.index(name) for name in wanted]


def conform(
    data: Boxes,
    names: tuple[str, ...] | None,
    covariate_names: tuple[str, ...] | None,
    levels: tuple[tuple | None, ...],
) -> Boxes:
    """Matches new data to a fit: columns by name, and ordinal levels by label."""
    if columns := _positions(names, data.names, "column"):
        data = data.select(columns)
    if data.covariates is not None and (
        used := _positions(covariate_names, data.covariate_names, "covariate")
    ):
        data = data.replace(covariates=data.covariates[:, used], covariate_names=covariate_names)
    if data.dim != len(levels):
        raise ValueError(f"The fit has {len(levels)} columns, but the data have {data.dim}.")
    lower, upper = data.lower.copy(), data.upper.copy()
    for j, (known, given) in enumerate(zip(levels, data.levels)):
        seen = ~data.is_missing[:, j]
        if (known is None) != (given is None) and seen.any():
            raise ValueError(
                f"Only one of the fit and the data treats {column_label(names, j)} as ordinal."
            )
        if known is not None and given is not None:
            index = np.array([known.index(label) if label in known else np.nan for label in given])
            lower[seen, j] = index[lower[seen, j].astype(int)]
            upper[seen, j] = lower[seen, j] + 1
    unknown = np.isnan(lower)
    refuse_entries(unknown & (data.weights > 0)[:, None], "the fit never saw this level", names)
    lower[unknown], upper[unknown] = -np.inf, np.inf
    return data.replace(lower=lower, upper=upper, levels=levels, names=names or data.names)


def _by_slabs(
    function: Callable[[Boxes, PRNGKeyArray], Any], data: Boxes, key: PRNGKeyArray
) -> Any:
    """Runs on a fixed number of rows at a time, which bounds both memory and compilation."""
    size = 32 if data.rows <= 64 else 256
    parts = []
    for start in range(0, data.rows, size):
        slab = data.take(np.minimum(start + np.arange(size), data.rows - 1))
        parts.append(jax.tree.map(np.asarray, function(slab, jax.random.fold_in(key, start))))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: data.rows], *parts)


def default_points(data: Boxes) -> int:
    """As many as about half a second buys, from 128 to 16,384."""
    return int(np.clip(2 ** np.round(np.log2(2e7 / data.lower.size)), 128, 16384))


def log_masses(model: AbstractModel, data: Boxes, key: PRNGKeyArray, points: int) -> np.ndarray:
    return _by_slabs(lambda slab, key: model.log_mass(slab, key=key, points=points), data, key)


def impute(model: Parameters, data: Boxes, key: PRNGKeyArray, points: int) -> Imputation:
    def moments(slab: Boxes, key: PRNGKeyArray) -> tuple[np.ndarray, np.ndarray]:
        mean, covariance, _, _ = model.moments(slab, key=key, points=points)
        return np.asarray(mean), np.diagonal(np.asarray(covariance), axis1=1, axis2=2)

    mean, variance = _by_slabs(moments, data, key)
    return Imputation(mean, np.sqrt(np.maximum(variance, 0)), data.names)


def level_probabilities(
    model: Parameters, data: Boxes, key: PRNGKeyArray, points: int
) -> dict[str | int, Float[np.ndarray, "rows levels"]]:
    cuts = data.cuts
    edges = np.zeros((max(*cuts, 1), data.dim, 1))
    for j, column in enumerate(model.thresholds or ()):
        edges[: len(column), j, 0] = column

    def distribution(slab: Boxes, key: PRNGKeyArray) -> np.ndarray:
        standard, law, cells, _ = enter(model, slab)
        center = np.broadcast_to(location(standard, slab), slab.lower.shape).T
        plan = Plan(plan_cells(law, cells, key), points)
        scaled = (edges - center) / standard.scale[:, None]
        return np.asarray(integrate(missing_distribution, law, cells, plan, scaled)).T

    below = _by_slabs(distribution, data, key)
    probabilities = {}
    for j, labels in enumerate(data.levels):
        if labels:
            shares = np.maximum(np.diff(below[:, j, : cuts[j]], prepend=0, append=1), 0)
            certain = data.lower[:, j, None] == np.arange(len(labels))
            name = data.names[j] if data.names else j
            probabilities[name] = np.where(data.is_missing[:, j, None], shares, certain)
    return probabilities


@jax.jit
def _draw_cells(law: Any, cells: Any, plan: Any, key: PRNGKeyArray) -> Any:
    dim, rows = cells.lower.shape
    plan = plan._replace(shifts=jax.random.bits(key, (dim + 2, rows), jnp.uint32))
    return map_rows(lambda c, p: box_draw(law, c, p, Effort(_DRAW_POINTS, 1)), 32, cells, plan).T


def draw(
    model: Parameters, data: Boxes, key: PRNGKeyArray, n: int
) -> Float[np.ndarray, "n rows dim"]:
    def draws(slab: Boxes, key: PRNGKeyArray) -> np.ndarray:
        standard, law, cells, _ = enter(model, slab)
        plan = plan_cells(law, cells, key)
        x = np.stack([_draw_cells(law, cells, plan, part) for part in jax.random.split(key, n)])
        x = location(standard, slab) + standard.scale * x
        lower, upper, _ = latent_bounds(slab, standard.thresholds)
        return np.maximum(np.minimum(x, np.nextafter(upper, -np.inf)), lower).swapaxes(0, 1)

    return _by_slabs(draws, data, key).swapaxes(0, 1)
