"""The measurements and the noise family, checked and put in standard units."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from qmix.data.boxes import Boxes
from qmix.ecm.shapes import ShapeChart
from qmix.families.base import AbstractFamily, field_names
from qmix.families.parameters import check_known, values_of, with_values
from qmix.families.shape import shapes_of
from qmix.models.sparse.channel import (
    LOC,
    SCATTER,
    Channel,
    NoiseChart,
    Reading,
    improve_noise,
    noise_at,
)
from qmix.special.arrays import Numbers, namespace


def noise_template(family: Any, fixed: Any, intercept: bool) -> tuple[AbstractFamily, set[str]]:
    """A model with the values that are given, and their names."""
    if isinstance(family, AbstractFamily):
        if fixed:
            raise ValueError("An instance is held as it is. With fixed=, pass the family's class.")
        if family.loc.shape != (1,):
            raise ValueError(f"The noise must have one dimension, but loc is {family.loc.shape}.")
        return family, set(field_names(family)) - ({"loc"} if intercept else set())
    if not (isinstance(family, type) and issubclass(family, AbstractFamily)):
        raise ValueError(f"family must be a family such as qmix.StudentT, not {family!r}.")
    if not isinstance(fixed or {}, Mapping):
        raise ValueError("fixed must give values, as in {'df': 3}.")
    starts = {name: shape.start for name, shape in shapes_of(family).items()}
    starts |= {"loc": 0.0, "scatter": 1.0, "skew": 0.0}
    values: Any = {name: starts[name] for name in field_names(family)}
    given = ({} if intercept else {"loc": 0.0}) | dict(fixed or {})
    check_known(given, values)
    template = family(**values | given)
    if "skew" in given and "scatter" not in given:
        raise ValueError("A fixed skew needs a fixed scatter. For no skew, use StudentT.")
    return template, set(given)


@dataclasses.dataclass
class Problem:
    """Measurements y = origin + unit * (A x + noise).

    Attributes:
        start: The noise's first coordinates.
        is_scale_free: Whether every cell ends at one threshold, so that the norm is unknown.
        is_one_sided: Whether the intercept alone explains every cell.
    """

    chart: NoiseChart
    channel: Channel
    start: Numbers
    origin: Numbers
    unit: Numbers
    has_intercept: bool
    learns_scale: bool
    is_scale_free: Numbers
    is_one_sided: Numbers

    @property
    def share(self) -> Numbers:
        return self.channel.weights / self.channel.weights.sum()

    def with_free(self, free: Numbers) -> "Problem":
        return dataclasses.replace(self, channel=self.channel._replace(free=free))

    def improve(
        self,
        point: Numbers,
        ridge: Numbers,
        m: Numbers,
        variance: Numbers,
        least_scatter: Numbers,
        penalty: Numbers = 0.0,
    ) -> Reading:
        """`improve_noise`. On the host, rows are padded to a few sizes, which compile once."""
        xp, channel, rows = namespace(m), self.channel, len(m)
        scalars = (xp.asarray(value, m.dtype) for value in (ridge, least_scatter, penalty))
        ridge, least_scatter, penalty = scalars
        variance = xp.broadcast_to(xp.asarray(variance, m.dtype), m.shape)
        if xp is np:
            grain = max(1 << rows.bit_length() >> 2, 1024)

            def pad(values: Numbers, fill: float = 0.0) -> np.ndarray:
                return np.concatenate([values, np.full(-rows % grain, fill)])

            lower, upper = pad(channel.lower, -np.inf), pad(channel.upper, np.inf)
            channel = channel._replace(lower=lower, upper=upper, weights=pad(channel.weights))
            m, variance = pad(m), pad(variance)
        found = improve_noise(
            self.chart, channel, point, ridge, m, variance, least_scatter, penalty
        )
        if xp is np:
            found = jax.tree.map(np.asarray, found)
        return found._replace(cells=jax.tree.map(lambda leaf: leaf[:rows], found.cells))

    def log_likelihood(self, standard: Numbers) -> Numbers:
        """In the units of the data, in which exact values have another density."""
        lower, upper, weights, *_ = self.channel
        return standard - (weights * (lower == upper)).sum() * namespace(lower).log(self.unit)

    def noise(self, point: Numbers, offset: Numbers, unit: Numbers) -> AbstractFamily:
        """The fitted family in the data's units. `offset` is what centring took from A x."""
        model = noise_at(self.chart, point, self.channel.template)
        values = jax.tree.map(namespace(point).asarray, values_of(model))
        values["loc"] = self.origin + unit * (values["loc"] - offset)
        values["scatter"] = values["scatter"] * unit**2
        values["skew"] = values.get("skew", 0) * unit
        return with_values(model, values)


def _extent(lower: Numbers, upper: Numbers, share: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """The mean and spread of the cells, and whether all their ends are one number."""
    xp = namespace(lower, upper, share)
    low, high = xp.where(xp.isinf(lower), upper, lower), xp.where(xp.isinf(upper), lower, upper)
    seen = share > 0
    least, most = xp.where(seen, low, np.inf).min(), xp.where(seen, high, -np.inf).max()
    low, high = xp.where(seen, low, least), xp.where(seen, high, least)
    # A huge bound that stands for infinity must not set the unit: use the end nearer the bulk.
    bulk = xp.median(xp.concatenate([low, high]))
    nearest = xp.clip(bulk, low, high)
    mean = xp.where(least == most, least, share @ nearest)
    widths = xp.median(high - low)
    spread = xp.sqrt(share @ (nearest - mean) ** 2 + widths**2 / 4)
    return mean, spread, least == most


def make_problem(boxes: Boxes, template: AbstractFamily, held: set[str]) -> Problem:
    """The arrays of `boxes` and `template` must be all NumPy or all JAX, and of one dtype."""
    xp = namespace(boxes)
    weights = xp.where(boxes.is_missing[:, 0], 0, boxes.weights)
    lower = xp.where(weights > 0, boxes.lower[:, 0], -np.inf)
    upper = xp.where(weights > 0, boxes.upper[:, 0], np.inf)
    origin, spread, has_one_end = _extent(lower, upper, weights / weights.sum())

    loc, deviation = template.loc[0], xp.sqrt(template.scatter[0, 0])
    learns_loc, learns_scale = "loc" not in held, "scatter" not in held
    is_scale_free = has_one_end & learns_scale & (learns_loc | (origin == loc))
    if not learns_loc:
        origin, spread = loc, xp.hypot(spread, origin - loc)
    unit = xp.where(spread > 0, spread, 1) if learns_scale else xp.maximum(spread, deviation)
    unit = xp.where(is_scale_free, 1, unit)
    overlap = (lower.max() < upper.min()) | (has_one_end & (lower == upper).any())
    is_open = xp.isinf(lower).all() | xp.isinf(upper).all()

    shapes = shapes_of(template)
    scaling = [name for name, shape in shapes.items() if shape.scaling]
    is_redundant = bool(scaling) and not held & {"scatter", "skew", *scaling}
    chart = ShapeChart.of(type(template), {name: name in held for name in shapes}, is_redundant)
    skew = getattr(template, "skew", xp.zeros(1))[0] / deviation
    log_scatter = 0.0 if learns_scale else 2 * xp.log(deviation / unit)
    start = xp.asarray([0.0, 0.0, log_scatter, skew, *chart.starts], lower.dtype)

    free = np.ones(len(start), bool)
    free[:4] = False, learns_loc, learns_scale, hasattr(template, "skew") and "skew" not in held
    free = free & ~((np.arange(len(free)) == SCATTER) & is_scale_free)
    return Problem(
        NoiseChart(chart),
        Channel((lower - origin) / unit, (upper - origin) / unit, weights, template, free),
        start,
        origin,
        unit,
        learns_loc,
        learns_scale,
        is_scale_free,
        free[LOC] & (is_open | (overlap & learns_scale)),
    )
