"""From the arguments of `fit` to merged rows, a start, and the parameters that are held."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from qmix.data.boxes import Boxes, kind_of
from qmix.data.merge import merge_rows, thin
from qmix.ecm.constraints import (
    Held,
    check_fits_form,
    free_origins,
    free_scales,
    mixing_scale_is_free,
    parse_fixed,
    pin_scales,
)
from qmix.ecm.shapes import ShapeChart
from qmix.ecm.structure import AbstractStructure, Form, form_of
from qmix.estimation import identify
from qmix.estimation.start import (
    gaussian_start,
    make_definite,
    marginal_thresholds,
    representative,
    reweighted_start,
)
from qmix.families.base import AbstractFamily, field_names
from qmix.families.parameters import (
    Parameters,
    Values,
    check_known,
    family_of,
    values_of,
    with_values,
)
from qmix.families.shape import shapes_of
from qmix.integrate.standard import (
    check_dim,
    check_match,
    latent_bounds,
    split_thresholds,
    threshold_places,
)

MAX_PARAMETERS = 12_000
_START_ROWS = 20_000


@dataclasses.dataclass
class Setup:
    """One estimation problem.

    Attributes:
        template: A model of the right types and shapes, with the held values.
        data: Merged rows, in float64.
        held: What is not estimated, because of the user or because the data cannot tell.
        undetermined: The part of `held` that the data ought to have told, but cannot.
        pinned, pivot: The columns kept at scatter 1, and the point that each scales about.
        floating: Ordinal columns, whose location is 0 by convention.
        starts: The user's start, if any, and the automatic one.
        faults: Notes that make the status "not_identified".
        left_out: The columns that cannot be fitted, and are missing from `data`.
        form: What `structure` means for these columns; None if the scatter is free or held.
        fixed: The part of `held` that the user gave.
        hopeless: Whether there is nothing to climb.
    """

    template: Parameters
    data: Boxes
    held: Held
    undetermined: Held
    shape_chart: ShapeChart
    pinned: np.ndarray
    pivot: np.ndarray
    floating: np.ndarray
    starts: list[Values]
    notes: list[str]
    faults: list[str]
    hopeless: bool
    left_out: np.ndarray
    structure: AbstractStructure | None
    form: Form | None
    fixed: Held


def as_float64(tree: Any) -> Any:
    return jax.tree.map(lambda a: np.asarray(a, None if a.dtype == bool else np.float64), tree)


def _template(family: Any, data: Boxes) -> Parameters:
    """The user's model, or a neutral one of the user's class, with every part that data need."""
    given = family if isinstance(family, Parameters) else None
    family = family_of(family)
    if isinstance(family, type) and issubclass(family, AbstractFamily):
        fields = {
            "loc": np.zeros(data.dim),
            "scatter": np.eye(data.dim),
            "skew": np.zeros(data.dim),
        }
        fields |= {name: shape.start for name, shape in shapes_of(family).items()}
        family = family(**{name: fields[name] for name in field_names(family) if name in fields})
    elif not isinstance(family, AbstractFamily):
        raise ValueError(f"family must be a family such as qmix.StudentT, not {family!r}.")
    elif family.loc.shape != (data.dim,):
        raise ValueError(f"The start's loc has shape {family.loc.shape}, for {data.dim} columns.")
    if given is not None:
        check_match(given.standardized(), data)
        return as_float64(given)
    coef = None if data.covariates is None else np.zeros((data.covariates.shape[1], data.dim))
    cuts = marginal_thresholds(data) if any(data.cuts) else None
    return Parameters(as_float64(family), coef, split_thresholds(cuts, data.cuts))


def _hold(fixed: Any, template: Parameters, is_instance: bool) -> tuple[Values, Held]:
    """The template's values with the fixed ones put in, and where those are. NaN stays free."""
    values = values_of(template)
    if not isinstance(fixed, Mapping):
        held = parse_fixed(fixed, values)
        if fixed and not is_instance:
            raise ValueError("With a family's class, fixed must give values, as in {'df': 3}.")
        return values, held
    check_known(fixed, values)
    masks = {}
    for name, given in fixed.items():
        shape = values[name].shape
        try:
            if name == "thresholds" and isinstance(given, list | tuple):
                given = np.concatenate([np.ravel(part) for part in given])
            given = np.asarray(given, float)
            if name == "scatter" and given.ndim < 2:
                given = np.diag(np.broadcast_to(given, shape[:1]))
            given = np.broadcast_to(given, shape)
        except (TypeError, ValueError):
            raise ValueError(f"fixed[{name!r}] must be numbers of shape {shape}.") from None
        if name == "scatter":
            given = np.where(np.isnan(given), given.T, given)
        if np.isinf(given).any():
            raise ValueError(f"fixed[{name!r}] must be finite.")
        masks[name] = ~np.isnan(given)
        values[name] = np.where(masks[name], given, values[name])
    held = parse_fixed(masks, values)
    if (np.diagonal(values["scatter"]) <= 0).any():
        raise ValueError("fixed['scatter'] must have a positive diagonal.")
    return values, held


def _tie_variances(scatter: np.ndarray, held: Held, form: Form) -> tuple[np.ndarray, np.ndarray]:
    """A held variance also holds those that the form ties to it."""
    variances, sources = np.diagonal(scatter), form.tied & np.diagonal(held["scatter"])
    tied = np.where(sources.any(1), variances[sources.argmax(1)], variances)
    if not np.allclose(tied, np.where(np.diagonal(held["scatter"]), variances, tied), 1e-9, 0):
        raise ValueError("The structure needs equal variances where fixed holds different ones.")
    growth = np.sqrt(tied / variances)
    return scatter * growth * growth[:, None], np.diag(sources.any(1))


def _with_held(start: Values, values: Values, held: Held) -> Values:
    """Puts the held values into a start, and keeps it a valid model."""
    merged = {name: np.where(held[name], values[name], start[name]) for name in values}
    free, diagonal = ~held["scatter"], np.eye(len(held["loc"]), dtype=bool)
    size = np.sqrt(np.diagonal(merged["scatter"]) / np.diagonal(start["scatter"]))
    scatter = np.where(free, start["scatter"] * size * size[:, None], merged["scatter"])
    for _ in range(200):
        size = np.sqrt(np.diagonal(scatter))
        lowest = np.linalg.eigvalsh(scatter / size / size[:, None])[0]
        if lowest > (1e-3 if (~free & ~diagonal).any() and free.any() else 0) or not free.any():
            break
        scatter = np.where(free, make_definite(scatter, 0.1) * np.where(diagonal, 1.2, 1), scatter)
    return merged | {"scatter": scatter}


def _ordered_thresholds(start: Values, values: Values, held: Held, cuts: tuple[int, ...]) -> Values:
    """Moves the start's thresholds, in order, to pass through the held ones."""
    if "thresholds" not in values or not held["thresholds"].any():
        return start
    columns = threshold_places(cuts)[0]
    moved = {name: start[name].copy() for name in ("loc", "thresholds")}
    for j in np.unique(columns[held["thresholds"]]):
        own, known = columns == j, (columns == j) & held["thresholds"]
        if (np.diff(values["thresholds"][known]) <= 0).any():
            raise ValueError(f"The fixed thresholds of column {j} must be increasing.")
        shift = values["thresholds"][known] - start["thresholds"][known]
        moved["thresholds"][own] += np.interp(
            start["thresholds"][own], start["thresholds"][known], shift
        )
        moved["loc"][j] += shift.mean()
    return start | moved


def known_margins(
    data: Boxes, values: Values, held: Held, pinned: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation where it is held or a convention, or NaN."""
    ordinal, deviation = data.is_ordinal, np.sqrt(np.diagonal(values["scatter"]))
    mean = np.where(held["loc"] & (data.covariates is None), values["loc"], np.nan)
    deviation = np.where(np.diagonal(held["scatter"]), deviation, np.nan)
    return np.where(ordinal, 0, mean), np.where(ordinal | pinned, 1, deviation)


def _automatic_start(
    sample: Boxes, family: AbstractFamily, values: Values, held: Held, pinned: np.ndarray
) -> Values:
    """A Gaussian start for x, less what a held skew adds to its mean and covariance."""
    if "skew" in values and (skew := values["skew"] * held["skew"]).any():
        unit = {"loc": 0 * skew, "scatter": np.eye(sample.dim), "skew": np.ones_like(skew)}
        law = with_values(family, values | unit)
        mean, variance = law.mean[0], law.covariance[0, 0] - law.mean[0]  # those of z
        if np.isfinite(variance):
            shift, spread = mean * skew, variance * skew * skew[:, None]
            of_x = {"loc": values["loc"] + shift, "scatter": mean * values["scatter"] + spread}
            start = _gaussian_start(sample, family, values | of_x, held, pinned)
            least = 0.1 * np.eye(sample.dim) * start["scatter"]
            scatter = np.where(
                least > 0, np.maximum(start["scatter"] - spread, least), start["scatter"] - spread
            )
            return start | {
                "loc": start["loc"] - shift,
                "scatter": make_definite(scatter / mean, 0.1),
            }
    return _gaussian_start(sample, family, values, held, pinned)


def _gaussian_start(
    sample: Boxes, family: AbstractFamily, values: Values, held: Held, pinned: np.ndarray
) -> Values:
    ordinal, robust = sample.is_ordinal, bool(shapes_of(family))
    lower, upper, _ = latent_bounds(sample, values.get("thresholds"))
    mean, deviation = known_margins(sample, values, held, pinned)
    is_plain = robust and sample.kind == "exact" and sample.covariates is None
    if is_plain and (start := reweighted_start(sample, with_values(family, values), mean)):
        return values | start
    free_covariates = np.zeros(0, bool)
    if sample.covariates is not None:
        free_covariates = np.logical_not(held["coef"].all(1))
        offset = (
            sample.covariates[..., ~free_covariates] @ values["coef"][~free_covariates] * ~ordinal
        )
        lower, upper = lower - offset, upper - offset
    return values | gaussian_start(sample, lower, upper, mean, deviation, robust, free_covariates)


def batch_starts(setup: Setup, data: Boxes, pivot: np.ndarray) -> Values:
    """Stacked starts for merged problems that are set up alike."""
    values = values_of(setup.template)
    start = _automatic_start(data, setup.template.family, values, setup.fixed, setup.pinned)
    start = {
        name: np.broadcast_to(start[name], (len(pivot), *values[name].shape)) for name in values
    }
    start = pin_scales(start, setup.pinned, pivot, data.cuts)
    if not setup.fixed["scatter"].any():
        return {name: np.where(setup.fixed[name], values[name], start[name]) for name in values}
    each = [
        _with_held({name: start[name][k] for name in values}, values, setup.fixed)
        for k in range(len(pivot))
    ]
    return {name: np.stack([one[name] for one in each]) for name in values}


def leave_out(data: Boxes, columns: np.ndarray) -> Boxes:
    return data.replace(
        lower=np.where(columns, -np.inf, data.lower),
        upper=np.where(columns, np.inf, data.upper),
        width=np.where(columns, np.inf, data.width),
        is_exact=data.is_exact & ~columns,
    )


def _column_masks(values: Values, columns: np.ndarray, cuts: tuple[int, ...]) -> Held:
    """Marks every parameter that belongs to some columns."""
    masks = Held({name: np.zeros(value.shape, bool) for name, value in values.items()})
    for name in {"loc", "coef", "skew"} & set(values):
        masks[name] |= columns
    masks["scatter"] |= columns | columns[:, None]
    if "thresholds" in values:
        masks["thresholds"] |= columns[threshold_places(cuts)[0]]
    return masks


def _drop_unused_levels(data: Boxes) -> Boxes:
    """Levels that occur only in rows of weight 0 get no threshold."""
    if not any(data.cuts):
        return data
    lower, levels = data.lower.copy(), list(data.levels)
    for j in np.flatnonzero(data.cuts):
        seen = np.isfinite(lower[:, j])
        used, lower[seen, j] = np.unique(lower[seen, j], return_inverse=True)
        levels[j] = tuple(data.levels[j][int(index)] for index in used)  # pyright: ignore
    upper = np.where(data.is_ordinal & np.isfinite(lower), lower + 1, data.upper)
    return data.replace(lower=lower, upper=upper, levels=tuple(levels))


def set_up(family: Any, data: Boxes, fixed: Any, structure: AbstractStructure | None) -> Setup:
    check_dim(data.dim)
    data = as_float64(data)
    if not data.weights.any():
        raise ValueError("There are no rows to fit: every weight is 0.")
    data = _drop_unused_levels(merge_rows(data))
    template = _template(family, data)
    if (
        count := sum(np.size(v) for v in values_of(template).values()) - data.dim**2 // 2
    ) > MAX_PARAMETERS:
        raise ValueError(f"The model has about {count} parameters; the limit is {MAX_PARAMETERS}.")
    is_instance = not isinstance(family, type)
    values, held = _hold(fixed, template, is_instance)
    given = Held(held)
    form = form_of(structure, data.dim, data.is_complex)
    check_fits_form(held, form)
    form = None if held["scatter"].all() else form
    if form:
        values["scatter"], held["scatter"] = _tie_variances(values["scatter"], held, form)
    shapes = shapes_of(template.family)
    redundant = bool(mixing_scale_is_free(values, held, shapes))

    empty, faults = identify.empty_columns(data, values, held)
    undetermined = _column_masks(values, empty, data.cuts)
    undetermined["scatter"] &= form is None  # a form may tell them from the other columns
    placeholders = {name: np.zeros_like(value) for name, value in values.items()}
    placeholders |= {"scatter": np.eye(data.dim), "thresholds": values.get("thresholds")}
    if empty.any():
        shared = data.lower.max(0, initial=-np.inf), data.upper.min(0, initial=np.inf)
        placeholders["loc"] = np.where(data.is_ordinal, 0, representative(*shared))
        data = merge_rows(leave_out(data, empty))
    if data.rows and "coef" in values:
        aliased, collinear = identify.collinear_covariates(data, held)
        undetermined["coef"] |= aliased[:, None]
        faults += collinear
    undetermined = Held({name: undetermined[name] & ~held[name] for name in values})
    values = {
        name: np.where(undetermined[name], placeholders[name], values[name]) for name in values
    }
    held = Held({name: held[name] | undetermined[name] for name in values})
    # A form borrows from the other entries, so only the climb can tell what the data lack.
    lent = Held(held | {"scatter": held["scatter"] | (~np.eye(data.dim, dtype=bool) & bool(form))})
    too_few = identify.too_few_rows(data, lent) if data.rows else []
    faults += too_few or identify.unseen_pairs(data, lent)

    floating = free_origins(held, data) & ~held["loc"]
    pinned, pivot, starts = np.zeros(data.dim, bool), values["loc"], [values]
    if data.rows:
        data = data.replace(kind=kind_of(data.is_exact, data.is_missing))
        pinned, pivot = free_scales(values, held, data, form)
        start = values | ({"thresholds": marginal_thresholds(data)} if any(data.cuts) else {})
        start = _automatic_start(thin(data, _START_ROWS), template.family, start, held, pinned)
        if too_few or (form and data.rows <= data.dim):
            start["scatter"] = make_definite(start["scatter"], 0.1)
        start = _ordered_thresholds(start, values, held, data.cuts)
        starts = [values, start] if is_instance else [start]
    starts = [_with_held(pin_scales(s, pinned, pivot, data.cuts), values, held) for s in starts]
    family = dataclasses.replace(
        template.family, **{name: starts[-1][name] for name in field_names(template.family)}
    )  # its constructor checks the fixed values
    template = with_values(Parameters(family, template.coef, template.thresholds), starts[-1])

    notes = []
    if (cut_once := pinned & ~data.is_ordinal).any():
        listed = identify.list_columns(data.names, np.flatnonzero(cut_once))
        notes.append(
            f"One threshold cannot tell the scale of {listed}, so the scatter there is pinned to 1."
        )
    if redundant:
        notes.append("The scale of z is arbitrary, and is set so that E z = 1.")
    chart = ShapeChart.of(type(family), held, redundant)
    held["scatter"] = held["scatter"] | np.diag(pinned)
    free = {name: ~mask for name, mask in held.items()} | {"scatter": np.tril(~held["scatter"])}
    count = sum(int(mask.sum()) for mask in free.values()) - int(floating.sum()) - redundant
    if form:
        count += form.count_given(np.diagonal(held["scatter"])) - int(free["scatter"].sum())
    extras = [name for name in ("skew", *shapes) if name in free and free[name].any()]
    faults += identify.too_few_cells(data, count, extras)
    pinned = pinned | np.diagonal(undetermined["scatter"])
    hopeless = bool(too_few) or not data.rows
    return Setup(
        template,
        data,
        held,
        undetermined,
        chart,
        pinned,
        pivot,
        floating,
        starts,
        notes,
        faults,
        hopeless,
        empty,
        structure,
        form,
        given,
    )
