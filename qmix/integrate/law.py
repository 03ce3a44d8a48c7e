"""What the kernels see of a model and of the data: standardised arrays, with rows last."""

from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from qmix.special.quadrature import Proposal

Values = Float[Array, "..."]


class Mixing(Protocol):
    """The law of z. `qmix.AbstractMixing` documents the members."""

    center: Any
    spread: Any
    is_continuous: ClassVar[bool]

    @property
    def quadrature_nodes(self) -> int: ...
    @property
    def tail_index(self) -> Any: ...
    def log_density(self, s: Values) -> Values: ...
    def nodes(self, u: Values, proposal: Proposal, quadrature: bool) -> tuple[Values, Values]: ...
    def log_tilted_mean(self, power: Values, chi: Values, psi: Values) -> Values: ...


class Law(NamedTuple):
    """x = z skew + sqrt(z) chol eps, in units where the scatter has a unit diagonal."""

    chol: Float[Array, "dim dim"]
    skew: Float[Array, " dim"] | None
    mixing: Mixing


class Cells(NamedTuple):
    """Boxes less their location, in the units of a `Law`.

    `width` is 1 for an exact entry, whose `lower` and `upper` are equal.
    """

    lower: Float[Array, "dim rows"]
    upper: Float[Array, "dim rows"]
    width: Float[Array, "dim rows"]
    exact: Bool[Array, "dim rows"]

    @property
    def missing(self) -> Bool[Array, "dim rows"]:
        return jnp.isinf(self.lower) & jnp.isinf(self.upper)


class RowScores(NamedTuple):
    """Each row's log mass and its derivatives.

    `loc`, `skew` and `scatter` are whitened: they are derivatives in a, b and D, where
    loc + chol a, skew + chol b and chol (I + D) chol' are the parameters.
    """

    log_mass: Float[Array, " rows"]
    loc: Float[Array, "dim rows"]
    skew: Float[Array, "dim rows"]
    scatter: Float[Array, "dim dim rows"]
    mixing: Float[Array, "leaves rows"]
    lower: Float[Array, "dim rows"]
    upper: Float[Array, "dim rows"]
    mixing_mean: Float[Array, " rows"]
    mixing_inverse_mean: Float[Array, " rows"]


def stack_leaves(per_row: Any, like: Float[Array, " rows"]) -> Float[Array, "leaves rows"]:
    """Flattens a mixing law whose leaves have a leading row axis, as `ravel_pytree` would."""
    rows = like.shape[0]
    leaves = [leaf.reshape(rows, -1).T for leaf in jax.tree.leaves(per_row)]
    return jnp.concatenate([jnp.zeros((0, rows), like.dtype), *leaves])
