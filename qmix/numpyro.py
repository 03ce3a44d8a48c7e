"""NumPyro distributions: each family, and `Quantized` for what a quantizer leaves of one."""

# NumPyro annotates its members in ways that no subclass can match.
# pyright: reportIncompatibleMethodOverride=false, reportArgumentType=false

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from qmix.data.boxes import Boxes
from qmix.data.quantizer import Quantizer
from qmix.families import gaussian, hyperbolic, student
from qmix.families.base import AbstractFamily, field_names
from qmix.families.parameters import with_values
from qmix.families.shape import shapes_of
from qmix.integrate.rows import make_plan
from qmix.integrate.standard import cast

try:
    from numpyro.distributions import Distribution, constraints
    from numpyro.distributions.util import validate_sample
except ImportError as error:
    raise ImportError("qmix.numpyro needs NumPyro: pip install numpyro") from error

_EVENT_RANKS = {"loc": 1, "skew": 1, "scatter": 2}
_DOMAINS = {
    "positive": constraints.positive,
    "real": constraints.real,
    "probability": constraints.unit_interval,
}
_POINT_BUDGET = 2**14


class _Constrained:
    """Not a `Distribution`, in which NumPyro wants `arg_constraints` to be a constant."""

    @property
    def arg_constraints(self: Any) -> dict[str, Any]:
        found = {name: _DOMAINS[shape.domain] for name, shape in shapes_of(self.family).items()}
        found |= {name: self.support for name in ("loc", "skew") if name in self.fields}
        scatter = constraints.positive_definite if self.event_shape else constraints.positive
        return found | {"scatter": scatter}


class Family(_Constrained, Distribution):
    """The distribution of a qmix family, whose parameters are given by keyword.

    If `scatter` has fewer than two axes it is a variance, and the event is a scalar. All
    parameters may have batch axes. To wrap a family of your own, subclass this and set `family`.
    """

    family: ClassVar[type[AbstractFamily]]
    pytree_data_fields = ("fields",)

    def __init__(
        self,
        loc: Any = 0.0,
        scatter: Any = 1.0,
        *,
        validate_args: bool | None = None,
        **others: Any,
    ):
        given = {"loc": loc, "scatter": scatter} | others
        if set(given) != set(names := field_names(self.family)):
            raise TypeError(
                f"{type(self).__name__} takes {', '.join(names)}; got {', '.join(given)}."
            )
        fields = {
            name: jnp.asarray(value, jnp.result_type(value, float)) for name, value in given.items()
        }
        event_shape = fields["scatter"].shape[-1:] if fields["scatter"].ndim >= 2 else ()
        batches = []
        for name, value in fields.items():
            rank = _EVENT_RANKS.get(name, 0)
            value = value if event_shape else value[(..., *[None] * rank)]
            batches.append(value.shape[: max(value.ndim - rank, 0)])
            fields[name] = jnp.broadcast_to(value, batches[-1] + (event_shape or (1,)) * rank)
        self.fields = fields
        super().__init__(jnp.broadcast_shapes(*batches), event_shape, validate_args=validate_args)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in field_names(cls.family):
            setattr(cls, name, property(functools.partial(cls._parameter, name=name)))

    def _parameter(self, name: str) -> Array:
        value = self.fields[name]
        return value if self.event_shape else value[(..., *[0] * _EVENT_RANKS.get(name, 0))]

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Any:
        return constraints.real_vector if self.event_shape else constraints.real

    @property
    def dim(self) -> int:
        return self.fields["scatter"].shape[-1]

    def by_rows(
        self, function: Callable[..., Array], shape: tuple[int, ...], *tables: Array
    ) -> Array:
        """function(model, *tables) with `shape` flattened into rows, and then restored.

        Rows that differ only in their location share one model, which is far faster.
        """

        def rows(array: Array, rank: int) -> Array:
            tail = array.shape[array.ndim - rank :]
            return jnp.broadcast_to(array, shape + tail).reshape(math.prod(shape), *tail)

        def model(fields: dict[str, Array]) -> AbstractFamily:
            blank = object.__new__(self.family)  # NumPyro checks the values, or masks them
            return with_values(blank, fields)

        tables = tuple(rows(table, table.ndim - len(shape)) for table in tables)
        ranks = {name: _EVENT_RANKS.get(name, 0) for name in self.fields}
        varying = {n: rows(v, ranks[n]) for n, v in self.fields.items() if v.ndim > ranks[n]}
        if set(varying) <= {"loc"}:
            result = function(model(self.fields | varying), *tables)
        else:

            def one(own: dict[str, Array], *row: Array) -> Array:
                return function(model(self.fields | own), *(entry[None] for entry in row))[0]

            result = jax.vmap(one)(varying, *tables)
        return result.reshape(shape + result.shape[1:])

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape + self.batch_shape
        keys = jax.random.split(key, shape)
        draws = self.by_rows(lambda model, keys: model.sample(keys[0], len(keys)), shape, keys)
        return draws.reshape(shape + self.event_shape)

    @validate_sample
    def log_prob(self, value: Any) -> Array:
        table = jnp.asarray(value) if self.event_shape else jnp.asarray(value)[..., None]
        shape = jnp.broadcast_shapes(table.shape[:-1], self.batch_shape)
        table = jnp.broadcast_to(table, (*shape, self.dim))
        return self.by_rows(lambda model, x: model.log_prob(x), shape, table)

    def _moment(self, name: str, pick: Callable[[Array], Array]) -> Array:
        def moment(model: AbstractFamily, rows: Array) -> Array:
            return jnp.broadcast_to(pick(getattr(model, name)), (len(rows), self.dim))

        return self.by_rows(moment, self.batch_shape, jnp.zeros(self.batch_shape)).reshape(
            self.shape()
        )

    @property
    def mean(self) -> Array:
        return self._moment("mean", lambda mean: mean)

    @property
    def variance(self) -> Array:
        return self._moment("covariance", jnp.diagonal)


class Gaussian(Family):
    family = gaussian.Gaussian


class StudentT(Family):
    family = student.StudentT


class SkewT(Family):
    family = student.SkewT


class Hyperbolic(Family):
    family = hyperbolic.Hyperbolic


class NormalInverseGaussian(Family):
    family = hyperbolic.NormalInverseGaussian


class GeneralizedHyperbolic(Family):
    family = hyperbolic.GeneralizedHyperbolic


def bounds(boxes: Boxes) -> Array:
    """Boxes as observations for `Quantized`: shape (rows, dim, 2)."""
    if boxes.is_ordinal.any():
        raise ValueError("Ordinal data have no bounds. Sample thresholds, and use a Quantizer.")
    return jnp.stack([boxes.lower, boxes.upper], -1)


class _Ordered(constraints.Constraint):
    """Bounds along a last axis of two. NaN in both is missing."""

    def __call__(self, value: Array) -> Array:
        return (value[..., 0] <= value[..., 1]) | jnp.isnan(value).all(-1)

    @property
    def event_dim(self) -> int:
        return 1

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> tuple:
        return (), ((), {})


class Quantized(Distribution):
    """The cell in which a draw from `base` falls.

    With a quantizer, values are its codes; -1 or NaN is missing. Without one they are bounds
    along a last axis of two (see `bounds`), and draws are exact values.

    Args:
        base: A family from this module.
        quantizer: Its thresholds may be sampled parameters.
        near: A qmix family with values near the posterior, such as a fit's `model`. The integrals
            are planned there, which makes the density smooth. By default they are planned at the
            current parameters. One column needs no plan.
        points: For each row, rounded up to a power of two. By default from 32 to 1024, more for
            fewer rows.
        seed: Fixes the points, since NUTS needs the same density at every call.
    """

    arg_constraints = {}
    pytree_data_fields = ("base", "quantizer", "near")
    pytree_aux_fields = ("points", "seed")

    def __init__(
        self,
        base: Family,
        quantizer: Quantizer | None = None,
        *,
        near: AbstractFamily | None = None,
        points: int | None = None,
        seed: int = 0,
        validate_args: bool | None = None,
    ):
        if not isinstance(base, Family):
            raise TypeError("base must be a family from qmix.numpyro, such as StudentT(...).")
        self.base, self.quantizer, self.near = base, quantizer, near
        self.points, self.seed = points, seed
        batch_shape = base.batch_shape
        if quantizer is not None:
            batch_shape = jnp.broadcast_shapes(batch_shape, quantizer.thresholds.shape[:-2])
        event_shape = base.event_shape + (2,) * (quantizer is None)
        super().__init__(batch_shape, event_shape, validate_args=validate_args)

    @constraints.dependent_property()
    def support(self) -> Any:
        cell = _Ordered()
        if self.quantizer is not None:
            cell = constraints.integer_interval(0, self.quantizer.thresholds.shape[-1])
        return constraints.independent(cell, 1) if self.base.event_shape else cell

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        x = jnp.asarray(self.base.expand(self.batch_shape).sample(key, sample_shape))
        if self.quantizer is None:
            return jnp.stack([x, x], -1)
        table = x if self.base.event_shape else x[..., None]
        return (table[..., None] >= self.quantizer.thresholds).sum(-1).reshape(x.shape)

    def _log_mass(self, model: AbstractFamily, cells: Array) -> Array:
        boxes = Boxes(cells[..., 0], cells[..., 1]).replace(kind="cells")
        points, key = (
            self.points or min(max(_POINT_BUDGET // boxes.rows, 32), 1024),
            jax.random.key(self.seed),
        )
        near = model if self.near is None or model.dim == 1 else cast(self.near, cells.dtype)
        return model.log_mass(boxes, make_plan(near, boxes, key=key, points=points))

    def log_prob(self, value: Any) -> Array:
        """-inf for a value that is no cell."""
        value = jnp.asarray(value, self.base.fields["scatter"].dtype)
        if self.quantizer is None:
            cells = value if self.base.event_shape else value[..., None, :]
            is_valid = (
                _Ordered()(cells) & ~(cells[..., 0] == jnp.inf) & ~(cells[..., 1] == -jnp.inf)
            )
        else:
            cells, is_valid = self._cells(value if self.base.event_shape else value[..., None])
        shape = jnp.broadcast_shapes(cells.shape[:-2], self.batch_shape)
        cells = jnp.where(is_valid[..., None], cells, jnp.nan)
        cells = jnp.broadcast_to(cells, (*shape, self.base.dim, 2))
        return jnp.where(
            is_valid.all(-1), self.base.by_rows(self._log_mass, shape, cells), -jnp.inf
        )

    def _cells(self, codes: Array) -> tuple[Array, Array]:
        assert self.quantizer is not None
        thresholds = jnp.asarray(self.quantizer.thresholds, codes.dtype)
        codes = jnp.broadcast_to(codes, jnp.broadcast_shapes(codes.shape, thresholds.shape[:-1]))
        is_cell = (
            (codes >= 0) & (codes <= (thresholds < jnp.inf).sum(-1)) & (codes == jnp.round(codes))
        )
        is_valid = is_cell | (codes == -1) | jnp.isnan(codes)
        rows = thresholds.shape[:1] if thresholds.ndim == 3 and len(thresholds) > 1 else (1,)
        table = jnp.where(is_cell, codes, jnp.nan).reshape(-1, *rows, codes.shape[-1])
        boxes = self.quantizer.boxes(table)
        return jnp.stack([boxes.lower, boxes.upper], -1).reshape(*codes.shape, 2), is_valid
