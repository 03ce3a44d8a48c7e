"""What all families share. A family adds only its mixing law, and perhaps a skew."""

import abc
import dataclasses
from typing import Any, ClassVar, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from qmix.data.boxes import Boxes
from qmix.families.mixing import AbstractMixing
from qmix.families.shape import shapes_of
from qmix.integrate import rows
from qmix.integrate.conditional import Moments
from qmix.integrate.rows import DEFAULT_POINTS, Plan
from qmix.integrate.standard import Standard, cast, make_standard
from qmix.special.arrays import Numbers, add_origin, as_array, is_traced, namespace
from qmix.special.sums import full_precision


def _as_vector(value: Any) -> Numbers:
    array = as_array(value)
    return array[None] if array.ndim == 0 else array


def _as_matrix(value: Any) -> Numbers:
    array = as_array(value)
    return array.reshape(1, 1) if array.size == 1 else array


def skew_field() -> Any:
    """Declares a family's `skew`."""
    return eqx.field(converter=_as_vector, kw_only=True)


def field_names(family: Any) -> list[str]:
    """The names of the parameters of a family or its class."""
    return [field.name for field in dataclasses.fields(family)]


def check_scatter(scatter: np.ndarray) -> None:
    variances = np.diagonal(scatter)
    if np.isfinite(scatter).all() and (variances > 0).all():
        unit = scatter / np.sqrt(variances) / np.sqrt(variances)[:, None]
        if np.abs(unit - unit.T).max() <= 2e-5 and np.linalg.eigvalsh(unit)[0] > 0:
            return
    raise ValueError("scatter must be a symmetric, positive definite matrix.")


@eqx.filter_jit
def _mixing(family: "AbstractFamily") -> AbstractMixing:
    return family.mixing()


@eqx.filter_jit
def _mixing_moments(family: "AbstractFamily") -> Float[Array, " 4"]:
    """E z^k for k = 1/2, 1, 3/2 and 2. A stack of families has its axis first."""

    def moments(one: "AbstractFamily") -> Array:
        return jax.vmap(one.mixing().moment)(jnp.arange(1, 5) / 2)

    return (jax.vmap(moments) if family.scatter.ndim == 3 else moments)(family)


@eqx.filter_jit
def _centered_sample(standard: Standard, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
    chol, skew, mixing = standard.law
    normal_key, mixing_key = jax.random.split(key)
    z = mixing.sample(mixing_key, n)[:, None].astype(chol.dtype)  # pyright: ignore
    with full_precision():
        x = jnp.sqrt(z) * (jax.random.normal(normal_key, (n, len(chol)), chol.dtype) @ chol.T)
    return (x if skew is None else x + z * skew) * standard.scale


class AbstractModel(eqx.Module):
    """Something that gives boxes a probability."""

    @abc.abstractmethod
    def standardized(self) -> Standard: ...

    @final
    def log_mass(
        self,
        boxes: Boxes,
        plan: Plan | None = None,
        *,
        key: PRNGKeyArray | None = None,
        points: int = DEFAULT_POINTS,
    ) -> Float[Array, " rows"]:
        """The log probability of each row's box; a density in its exact entries. Unweighted.

        With a plan it is smooth in the parameters. Without one it makes its own, from `key` and
        `points`.
        """
        return rows.log_mass(self, boxes, plan, key, points)

    @final
    def moments(
        self,
        boxes: Boxes,
        plan: Plan | None = None,
        *,
        key: PRNGKeyArray | None = None,
        points: int = DEFAULT_POINTS,
    ) -> Moments:
        """Each row's mean, covariance, E z and E 1/z, given its box. Options as for `log_mass`."""
        return rows.moments(self, boxes, plan, key, points)


class AbstractFamily(AbstractModel):
    """The law of x = loc + z skew + sqrt(z) scatter^(1/2) eps, with eps standard normal.

    A subclass declares its shape parameters with `shape_field`, declares `skew = skew_field()`
    if it is skewed, and implements `mixing`.

    Attributes:
        loc: Shape (dim,), or (rows, dim) for a location in each row.
        scatter: Shape (dim, dim).
    """

    loc: Numbers = eqx.field(converter=_as_vector, kw_only=True)
    scatter: Numbers = eqx.field(converter=_as_matrix, kw_only=True)
    limit_notes: ClassVar[dict[tuple[str, str], str]] = {}
    """What it means that a fit ends at the "low" or "high" limit of a shape parameter."""

    @abc.abstractmethod
    def mixing(self) -> AbstractMixing:
        """The law of z."""

    def __check_init__(self) -> None:
        dim = self.loc.shape[-1]
        shapes = shapes_of(self)
        expected = {"scatter": (dim, dim), "skew": (dim,)} | dict.fromkeys(shapes, ())
        for name in field_names(self):
            value = getattr(self, name)
            if name != "loc" and name not in expected:
                raise TypeError(f"Declare the field {name!r} with qmix.shape_field.")
            if value.shape != expected.get(name, value.shape[-2:]):
                raise ValueError(
                    f"With loc of shape {self.loc.shape}, {name} must have shape "
                    f"{expected.get(name, (dim,))}, not {value.shape}."
                )
            if is_traced(value):
                continue
            value = np.asarray(value)
            if not np.isfinite(value).all():
                raise ValueError(f"{name} must be finite, not {value}.")
            if name == "scatter":
                check_scatter(value)
            elif name in shapes and (domain := shapes[name].domain) != "real":
                # A field that scales with z may be 0: that is a limit of the family.
                too_low = value < 0 if shapes[name].scaling else value <= 0
                if too_low or (domain == "probability" and value >= 1):
                    raise ValueError(f"{name} must be a {domain} value, not {value}.")

    @property
    def dim(self) -> int:
        return self.scatter.shape[-1]

    @final
    def standardized(self) -> Standard:
        return make_standard(
            {name: getattr(self, name) for name in field_names(self)}, _mixing(self)
        )

    @final
    def log_prob(self, x: ArrayLike) -> Float[Array, "..."]:
        """The log density at x, of shape (..., dim). With one dimension, also of shape (rows,)."""
        values = as_array(x)
        if self.dim == 1 and values.ndim < 2:
            values = values[..., None]
        table = values.reshape(-1, values.shape[-1])
        xp = namespace(table)
        is_finite = xp.isfinite(table)
        boxes = Boxes.exact(xp.where(is_finite, table, 0)).replace(kind="exact")
        elsewhere = xp.where(xp.isnan(table).any(1), np.nan, -np.inf).astype(table.dtype)
        return jnp.where(is_finite.all(1), self.log_mass(boxes), elsewhere).reshape(
            values.shape[:-1]
        )

    @final
    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        standard = self.standardized()
        standard = cast(standard._replace(loc=None), jnp.result_type(self.loc, self.scatter))
        return add_origin(self.loc, _centered_sample(standard, key, n))

    @final
    def shifted(self, offset: ArrayLike) -> Self:
        """The family moved by an offset, such as a network's output of shape (rows, dim)."""
        move = as_array(offset)
        move = move[:, None] if self.dim == 1 and move.ndim == 1 and len(move) > 1 else move
        return eqx.tree_at(lambda family: family.loc, self, self.loc + move)

    def _skew_and_moments(self) -> tuple[Any, Numbers, Numbers]:
        xp = namespace(self)
        skew = getattr(self, "skew", xp.zeros(self.dim, self.scatter.dtype))
        if xp is jnp:
            return xp, skew, _mixing_moments(self).astype(self.scatter.dtype)
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            return xp, skew, np.asarray(_mixing_moments(self), self.scatter.dtype)

    @property
    def mean(self) -> Numbers:
        """The mean of x, or NaN where it has none."""
        xp, skew, moments = self._skew_and_moments()
        root, first = moments[..., :1], moments[..., 1:2]
        exists = ~xp.isnan(xp.where(skew == 0, root, first))
        return xp.where(exists, self.loc + xp.nan_to_num(first) * skew, np.nan)

    @property
    def covariance(self) -> Numbers:
        """The covariance of x, or NaN where it has none."""
        xp, skew, moments = self._skew_and_moments()
        across, down = skew[..., None, :], skew[..., None]
        first, mixed, second = (moments[..., k, None, None] for k in (1, 2, 3))
        is_skewed = (across != 0) | (down != 0)
        needed = xp.where((across != 0) & (down != 0), second, xp.where(is_skewed, mixed, first))
        first, second = xp.nan_to_num(first), xp.nan_to_num(second)
        value = first * self.scatter + (second - first**2) * across * down
        return xp.where(xp.isnan(needed), np.nan, value)

    @property
    def correlation(self) -> Numbers:
        """The correlation of x. Without a skew it is the normalised scatter, whatever the tails."""
        matrix = self.covariance if hasattr(self, "skew") else self.scatter
        xp = namespace(matrix)
        deviation = xp.sqrt(xp.diagonal(matrix, axis1=-2, axis2=-1))
        return matrix / deviation[..., None, :] / deviation[..., None]
