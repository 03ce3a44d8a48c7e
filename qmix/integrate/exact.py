"""Rows whose entries are all exact or missing: densities and scores with no box integral."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from qmix.integrate.factor import make_frame
from qmix.integrate.law import Cells, Law, RowScores, stack_leaves
from qmix.special.normal import LOG_SQRT_2PI
from qmix.special.sums import combine


class _Whitened(NamedTuple):
    """Residual and skew, whitened and projected on what the row's exact entries span."""

    residual: Float[Array, "dim rows"]
    skew: Float[Array, "dim rows"]
    projector: Float[Array, "dim dim #rows"]
    constant: Float[Array, " rows"]
    tilt: tuple[Array, Array, Array]


def _whiten(law: Law, cells: Cells, gaps: bool) -> _Whitened:
    dim, dtype = len(law.chol), law.chol.dtype
    inverse = solve_triangular(law.chol, jnp.eye(dim, dtype=dtype), lower=True)
    residual = inverse @ jnp.where(cells.exact, cells.lower, 0)
    skew = jnp.zeros_like(residual)
    if law.skew is not None:
        skew += (inverse @ law.skew)[:, None]
    if gaps:
        frame = make_frame(law.chol, jnp.argsort(~cells.exact, axis=0))
        assert frame.rotation is not None
        seen = frame.arrange(cells.exact)
        basis = frame.rotation * seen[:, None]
        projector = combine(basis[:, :, None], basis[:, None])
        residual, skew = combine(projector, residual[:, None]), combine(projector, skew[:, None])
        log_det = jnp.where(seen, jnp.log(jnp.diagonal(frame.factor).T), 0).sum(0)
    else:
        projector = jnp.eye(dim, dtype=dtype)[:, :, None]
        log_det = jnp.log(jnp.diagonal(law.chol)).sum()
    count = cells.exact.sum(0, dtype=dtype)
    constant = (residual * skew).sum(0) - log_det - count * LOG_SQRT_2PI
    tilt = (-count / 2, (residual * residual).sum(0), (skew * skew).sum(0))
    return _Whitened(residual, skew, projector, constant, tilt)


def exact_log_mass(law: Law, cells: Cells, gaps: bool) -> Float[Array, " rows"]:
    row = _whiten(law, cells, gaps)
    log_mass = row.constant + jax.vmap(law.mixing.log_tilted_mean)(*row.tilt)
    return jnp.where(cells.exact.any(0), log_mass, 0)


def exact_scores(law: Law, cells: Cells, gaps: bool) -> RowScores:
    residual, skew, projector, constant, tilt = _whiten(law, cells, gaps)
    differentiate = jax.value_and_grad(lambda law, *tilt: law.log_tilted_mean(*tilt), (0, 2, 3))
    value, (by_mixing, by_chi, by_psi) = jax.vmap(differentiate, (None, 0, 0, 0))(law.mixing, *tilt)
    inverse_z, z = -2 * by_chi, -2 * by_psi
    by_loc, by_skew = inverse_z * residual - skew, residual - z * skew
    by_scatter = by_loc[:, None] * residual - by_skew[:, None] * skew - projector
    seen = cells.exact.any(0)
    return RowScores(
        jnp.where(seen, constant + value, 0),
        by_loc,
        by_skew,
        by_scatter / 2,
        jnp.where(seen, stack_leaves(by_mixing, value), 0),
        jnp.zeros_like(residual),
        jnp.zeros_like(residual),
        z,
        inverse_z,
    )
