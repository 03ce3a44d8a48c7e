"""Which parameters are held, and the changes of scale that leave the likelihood as it is."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from qmix.data.boxes import Boxes
from qmix.ecm.structure import Form
from qmix.families.parameters import Values, check_known
from qmix.families.shape import Shape
from qmix.integrate.standard import threshold_places
from qmix.special.arrays import Numbers, is_traced, namespace

Fixed = str | Iterable[str] | Mapping[str, Any] | None


class Held(dict[str, np.ndarray]):
    """A mask for each parameter, true where it is held. Hashable, so `jit` takes it as static."""

    def _key(self) -> tuple:
        return tuple((name, mask.shape, mask.tobytes()) for name, mask in self.items())

    def __hash__(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Held) and self._key() == other._key()

    def __ne__(self, other: object) -> bool:
        return not self == other


def check_fits_form(held: Held, form: Form | None) -> None:
    if form and not held["scatter"].all() and np.tril(held["scatter"], -1).any():
        raise ValueError(
            "With a structure or complex data, fixed may hold the scatter's diagonal, but no "
            "entry off it. Leave those NaN."
        )


def parse_fixed(fixed: Fixed, values: Values) -> Held:
    """From names, or from a mask for each of some names."""
    if not isinstance(fixed, Mapping):
        fixed = dict.fromkeys([fixed] if isinstance(fixed, str) else fixed or (), True)
    check_known(fixed, values)
    held = Held()
    for name, value in values.items():
        mask = fixed.get(name, False)
        if is_traced(mask):
            raise ValueError(f"The mask for {name} must be a constant, not an argument of jit.")
        if name == "thresholds" and isinstance(mask, list | tuple):
            mask = np.concatenate([np.ravel(part) for part in mask]).astype(bool)
        mask = np.asarray(mask)
        if mask.dtype != bool or mask.shape not in ((), value.shape):
            raise ValueError(
                f"fixed[{name!r}] must be a boolean mask of shape {value.shape}. "
                "The held values are those of the model."
            )
        held[name] = np.broadcast_to(mask | mask.T if name == "scatter" else mask, value.shape)
    return held


def _nonzero_held(values: Values, held: Held, name: str) -> Numbers:
    """For each column, whether an entry of this parameter is held away from zero."""
    dim = len(values["scatter"])
    if name not in values:
        return np.zeros(dim, bool)
    return (held[name] & (values[name] != 0)).reshape(-1, dim).any(0)


def _held_thresholds(held: Held, data: Boxes) -> np.ndarray:
    """How many thresholds are held in each column."""
    mask = held.get("thresholds", np.zeros(0))
    return np.bincount(threshold_places(data.cuts)[0], mask, data.dim)


def free_origins(held: Held, data: Boxes) -> np.ndarray:
    """The ordinal columns whose location the data cannot tell from their thresholds."""
    return data.is_ordinal & (_held_thresholds(held, data) == 0)


def free_scales(
    values: Values, held: Held, data: Boxes, form: Form | None = None
) -> tuple[Numbers, Numbers]:
    """The columns whose scale the data cannot tell, and the point that each scales about.

    Those are ordinal columns and columns cut at one threshold, unless something held sets a scale,
    or the scatter's form ties theirs to one that is known. Leading axes of `data` count problems.
    """
    xp = namespace(values, data)
    if xp is np and data.lower.ndim == 2:
        head = data.take(slice(1024))
        if (np.isfinite(head.width) & (head.weights > 0)[:, None]).any(0).all():
            data = head  # it shows already that no column has a single threshold
    used = (data.weights > 0)[..., None]
    low, high = xp.isfinite(data.lower) & used, xp.isfinite(data.upper) & used
    edge = xp.where(low, data.lower, data.upper)
    least = xp.where(low | high, edge, np.inf).min(-2)
    greatest = xp.where(low | high, edge, -np.inf).max(-2)
    single = (least == greatest) & ~(low & high).any(-2)
    pivot = xp.where(single, least, values["loc"])

    ordinal = data.is_ordinal
    pivot = xp.where(ordinal, values["loc"], pivot)
    anchored = held["loc"] & (values["loc"] != pivot)
    if "thresholds" in values:
        columns = threshold_places(data.cuts)[0]
        owner = (columns == np.arange(data.dim)[:, None]) & held["thresholds"]
        at = xp.where(owner, values["thresholds"], 0).sum(1)
        count = owner.sum(1)
        pivot = xp.where(count == 1, at, pivot)
        anchored = (held["loc"] & (values["loc"] != pivot)) | (count > 1)
    for name in ("scatter", "skew", "coef"):
        anchored = anchored | _nonzero_held(values, held, name)
    free = (single | ordinal) & ~anchored
    return form.all_tied(free) if form else free, pivot


def mixing_scale_is_free(values: Values, held: Held, shapes: Mapping[str, Shape]) -> Numbers:
    """Whether z -> c z, with scatter / c and skew / c, stays within what is being estimated."""
    scaling = [name for name, shape in shapes.items() if shape.scaling]
    if not scaling or any(held[name] for name in scaling):
        return np.False_
    return ~(_nonzero_held(values, held, "scatter") | _nonzero_held(values, held, "skew")).any()


def scale_is_redundant(held: Held, shapes: Mapping[str, Shape]) -> bool:
    """The same, where the values are not known: nothing that scales with z may be held."""
    scaling = [name for name, shape in shapes.items() if shape.scaling]
    return bool(scaling) and not any(
        held[n].any() for n in (*scaling, "scatter", "skew") if n in held
    )


def scale_shapes(values: Values, shapes: Mapping[str, Shape], factor: Numbers) -> Values:
    """The shape parameters of factor * z."""
    return {name: values[name] * factor**shape.scaling for name, shape in shapes.items()}


def _spread(factor: Numbers, value: Numbers) -> Numbers:
    """Lines up a factor for each problem with the leading axes of a value."""
    return (
        factor.reshape(factor.shape + (1,) * (value.ndim - factor.ndim))
        if np.ndim(factor)
        else factor
    )


def rescale_mixing(values: Values, shapes: Mapping[str, Shape], factor: Numbers) -> Values:
    """The same law, written with factor * z."""
    shrunk = {
        name: values[name] / _spread(factor, values[name])
        for name in ("scatter", "skew")
        if name in values
    }
    return values | shrunk | scale_shapes(values, shapes, factor)


def pin_scales(
    values: Values, pinned: Numbers, pivot: Numbers, cuts: tuple[int, ...], variance: Numbers = 1
) -> Values:
    """Rescales the pinned columns about their pivots to a `variance`, which the data cannot see."""
    xp = namespace(values, pinned, pivot)
    scatter = values["scatter"]
    factor = xp.where(pinned, xp.sqrt(variance / xp.diagonal(scatter, axis1=-2, axis2=-1)), 1)
    factors = {"skew": factor, "coef": factor[..., None, :]}
    scaled = {name: values[name] * factors[name] for name in factors if name in values}
    unit = np.eye(scatter.shape[-1], dtype=bool) & pinned
    scaled["scatter"] = xp.where(
        unit, variance, scatter * (factor[..., None, :] * factor[..., None])
    )
    scaled["loc"] = xp.where(pinned, pivot + (values["loc"] - pivot) * factor, values["loc"])
    if "thresholds" in values:
        columns = threshold_places(cuts)[0]
        scaled["thresholds"] = values["thresholds"] + (factor[columns] - 1) * (
            values["thresholds"] - pivot[columns]
        )
    return values | scaled
