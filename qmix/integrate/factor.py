"""A Cholesky factor for each row's own order of the coordinates.

Gram-Schmidt on the rows of the shared factor loses half the digits that factoring the permuted
scatter would, and gives the rotation back to the shared frame. It is array arithmetic across
rows, because batched LAPACK calls can hang in JAX 0.10.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from qmix.integrate.law import Cells
from qmix.integrate.walk import Axes, draw_coordinate
from qmix.special.arrays import varying_like
from qmix.special.sums import combine

Vectors = Float[Array, "dim dim rows"]


class Frame(NamedTuple):
    """chol[order] = factor @ rotation in each row. Without an order, all rows share `factor`."""

    factor: Float[Array, "dim dim #rows"]
    rotation: Vectors | None
    order: Int[Array, "dim rows"] | None

    def arrange(self, values: Float[Array, "dim #rows"]) -> Float[Array, "dim #rows"]:
        return values if self.order is None else jnp.take_along_axis(values, self.order, 0)

    def restore(self, values: Float[Array, "dim rows"]) -> Float[Array, "dim rows"]:
        if self.order is None:
            return values
        return values.at[self.order, jnp.arange(values.shape[1])].set(values)

    def to_shared(self, whitened: Float[Array, "dim ... rows"]) -> Float[Array, "dim ... rows"]:
        """Rotates the first axis from each row's whitened frame to the shared one."""
        if self.rotation is None:
            return whitened
        rotation = self.rotation if whitened.ndim == 2 else self.rotation[:, :, None]
        return combine(rotation, whitened[:, None])

    def matrix_to_shared(self, symmetric: Vectors) -> Vectors:
        if self.rotation is None:
            return symmetric
        return self.to_shared(self.to_shared(symmetric).swapaxes(0, 1))

    def axes(self, cells: Cells, skew: Float[Array, " dim"] | None) -> Axes:
        """The cells in walking order, in units of their conditional standard deviations."""
        dim = self.factor.shape[0]
        diagonal = self.factor[jnp.arange(dim), jnp.arange(dim)]
        below = jnp.tri(dim, k=-1, dtype=bool)[:, :, None]
        return Axes(
            Cells(*map(self.arrange, cells)),
            None if skew is None else self.arrange(skew[:, None]),
            jnp.where(below, self.factor / diagonal[:, None], 0),
            diagonal,
        )


def _project_out(
    residuals: Vectors, vector: Float[Array, "dim rows"]
) -> tuple[Vectors, Float[Array, "dim rows"], Float[Array, "dim rows"]]:
    """Removes a direction from residuals[:, i]; returns them, their loadings and the direction."""
    direction = vector / jnp.sqrt(combine(vector, vector))
    loadings = combine(residuals, direction[:, None])
    return residuals - direction[:, None] * loadings, loadings, direction


def make_frame(chol: Float[Array, "dim dim"], order: Int[Array, "dim rows"] | None) -> Frame:
    if order is None:
        return Frame(chol[:, :, None], None, None)

    def step(residuals: Vectors, position: Array) -> tuple[Vectors, tuple[Array, Array]]:
        residuals, loadings, direction = _project_out(residuals, residuals[:, position])
        return residuals, (loadings, direction)

    _, (columns, rotation) = lax.scan(step, chol.T[:, order], jnp.arange(chol.shape[0]))
    return Frame(columns.swapaxes(0, 1), rotation, order)


def choose_order(
    chol: Float[Array, "dim dim"], skew: Float[Array, " dim"] | None, cells: Cells, log_z: Array
) -> Int[Array, "dim rows"]:
    """Exact coordinates first, missing ones last, and the least probable first among the rest."""
    dim, rows = cells.lower.shape
    index = jnp.arange(dim)[:, None]
    drift = None if skew is None else skew[:, None]
    huge = jnp.finfo(chol.dtype).max

    def step(state: tuple[Vectors, Array, Array], _: None) -> tuple[tuple, Array]:
        residuals, mean, used = state
        deviation = jnp.sqrt(jnp.where(used, 1, combine(residuals, residuals)))
        draw = draw_coordinate(
            cells, drift, deviation, mean / deviation, jnp.exp(-log_z / 2), jnp.full_like(mean, 0.5)
        )
        priority = jnp.where(cells.exact, -huge, jnp.where(cells.missing, 1, draw.log_mass))
        pivot = jnp.argmin(jnp.where(used, jnp.inf, jnp.nan_to_num(priority)), axis=0)
        chosen = index == pivot
        vector = combine(residuals.swapaxes(0, 1), chosen[:, None].astype(chol.dtype))
        residuals, loadings, _direction = _project_out(residuals, vector)
        mean = mean + loadings * jnp.where(chosen, draw.value, 0).sum(0)
        return (residuals, mean, used | chosen), pivot.astype(jnp.int32)

    residuals = jnp.broadcast_to(chol.T[:, :, None], (dim, dim, rows))
    state = (residuals, jnp.zeros_like(cells.lower), jnp.zeros((dim, rows), bool))
    return lax.scan(step, varying_like(state, cells), length=dim)[1]
