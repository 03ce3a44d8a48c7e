"""Models whose arrays may take any value, for gradient descent."""

from collections.abc import Iterable
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import paramax
from jax import lax
from jaxtyping import Array, Float

from qmix.families.parameters import (
    AnyModel,
    Parameters,
    check_known,
    family_of,
    values_of,
    with_values,
)
from qmix.families.shape import Shape, shapes_of
from qmix.special.sums import full_precision

Square = Float[Array, "dim dim"]


def unconstrain_scatter(scatter: Square, scale: Float[Array, " dim"]) -> Square:
    """The Cholesky factor in units of `scale`, with the log of its diagonal."""
    chol = jnp.linalg.cholesky(scatter / scale / scale[:, None])
    return jnp.tril(chol, -1) + jnp.diag(jnp.log(jnp.diagonal(chol)))


def constrain_scatter(free: Square, scale: Float[Array, " dim"]) -> Square:
    chol = jnp.tril(free, -1) + jnp.diag(jnp.exp(jnp.diagonal(free)))
    with full_precision():
        return chol @ chol.T * (scale * scale[:, None])


@final
class _Scatter(paramax.AbstractUnwrappable):
    factor: Square
    log_scale: Float[Array, " dim"]

    def unwrap(self) -> Square:
        return constrain_scatter(self.factor, jnp.exp(self.log_scale))


@final
class _Shape(paramax.AbstractUnwrappable):
    coordinate: Array
    shape: Shape = eqx.field(static=True)

    def unwrap(self) -> Array:
        return self.shape.constrain(self.coordinate)


@final
class _Increasing(paramax.AbstractUnwrappable):
    first: Array
    log_gaps: Array

    def unwrap(self) -> Array:
        return jnp.cumsum(jnp.concatenate([self.first, jnp.exp(self.log_gaps)]))


def trainable(model: AnyModel, *, fixed: str | Iterable[str] = ()) -> AnyModel:
    """The model with unconstrained arrays for leaves. `paramax.unwrap` gives a usable one.

    Args:
        model: A family, or `Parameters`.
        fixed: Names of parameters that get no gradient.
    """
    names, known = [fixed] if isinstance(fixed, str) else list(fixed), values_of(model)
    check_known(names, known)
    family = family_of(model)
    shapes = shapes_of(family)

    def wrap(name: str, given: Any) -> Any:
        value = jnp.asarray(given)
        if name in names:
            return paramax.NonTrainable(value)
        if name == "scatter":
            scale = lax.stop_gradient(jnp.sqrt(jnp.diagonal(value)))
            return _Scatter(unconstrain_scatter(value, scale), jnp.log(scale))
        if name == "thresholds":
            return _Increasing(value[:1], jnp.log(jnp.diff(value)))
        return _Shape(shapes[name].unconstrain(value), shapes[name]) if name in shapes else value

    wrapped = with_values(model, {n: wrap(n, known[n]) for n in known if n != "thresholds"})
    if isinstance(model, Parameters) and model.thresholds is not None:
        cuts = [wrap("thresholds", column) for column in model.thresholds]
        return eqx.tree_at(lambda tree: tree.thresholds, wrapped, cuts)
    return wrapped
