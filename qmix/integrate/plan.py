"""Plans: the choices that stay fixed while a box integral is differentiated or maximised."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from qmix.integrate.factor import choose_order, make_frame
from qmix.integrate.law import Cells, Law, Mixing
from qmix.integrate.tilt import choose_tilt
from qmix.integrate.walk import Axes, Paths, Points, walk
from qmix.special.arrays import varying_like
from qmix.special.quadrature import Proposal, locate

Tilt = Float[Array, "dim terms rows"]


class RowPlan(NamedTuple):
    """How each row is integrated. Any plan gives an unbiased mass; a good one a precise one.

    Attributes:
        order: The coordinates in walking order, or None for the order of the columns.
        tilt: The mean of each draw's normal before it is truncated, and its slope in log z
            if that is continuous.
        posterior: For log z: its posterior mean less the prior's, its posterior standard
            deviation, and the prior's.
        shifts: The random shift of the lattice.
    """

    order: Int[Array, "dim rows"] | None
    tilt: Tilt
    posterior: Float[Array, "3 rows"]
    shifts: UInt32[Array, "coordinates rows"] | None


def follow_prior(mixing: Mixing, posterior: Float[Array, "3 ..."]) -> Proposal:
    """The proposal for log z, moved as the posterior moves when the prior changes.

    A frozen proposal goes stale as the shape moves, and its noise swamps the shape's score when
    the prior is narrow. This one keeps the row's information about z and takes the current prior.
    """
    offset, spread, planned = posterior
    prior_share = jnp.minimum(spread / planned, 1) ** 2
    growth = 1 / (1 + prior_share * ((planned / mixing.spread) ** 2 - 1))
    offset = offset + jnp.tanh(offset) * (growth - 1) / jnp.maximum(1, jnp.sqrt(growth))
    return Proposal(mixing.center + offset, spread * jnp.sqrt(growth))


def tilt_at(plan_tilt: Tilt, standard_score: Points) -> Paths | Float[Array, "dim 1 rows"]:
    """The tilt of each walk, given how many deviations its log z is from the proposal's centre."""
    if plan_tilt.shape[1] == 1:
        return plan_tilt
    return plan_tilt[:, :1] + plan_tilt[:, 1:] * jnp.clip(standard_score, -2, 2)


def _fit_proposal(law: Law, axes: Axes, start: Proposal) -> tuple[Proposal, Tilt]:
    """The posterior of log z and the tilt as a line in log z, each given the other."""

    def refit(_: int, state: tuple[Proposal, Tilt]) -> tuple[Proposal, Tilt]:
        old, tilt = state

        def log_posterior(s: Points) -> Points:
            path = walk(axes, tilt_at(tilt, (s - old.center) / old.spread), None, s)
            return path.log_weight + law.mixing.log_density(s)

        new = locate(log_posterior, old)
        if len(tilt) == 1:
            return new, tilt
        ends = choose_tilt(axes, jnp.stack([new.center - new.spread, new.center + new.spread]))
        return new, jnp.stack([ends[:, 1] + ends[:, 0], ends[:, 1] - ends[:, 0]], 1) / 2

    # Under a strong skew, walks without a tilt misjudge where z lies.
    rounds = 1 if axes.skew is None else 1 + (jnp.abs(axes.skew / axes.diagonal).max() > 1)
    level = jnp.zeros((len(law.chol), 2, len(start.center)), law.chol.dtype)
    return lax.fori_loop(0, rounds, refit, varying_like((start, level), axes))


def plan_rows(
    law: Law, cells: Cells, shifts: UInt32[Array, "coordinates rows"] | None, *, reorder: bool
) -> RowPlan:
    law, cells = lax.stop_gradient((law, cells))
    mixing, dim = law.mixing, len(law.chol)
    ones = jnp.ones_like(cells.lower[0])
    prior = proposal = Proposal(mixing.center * ones, mixing.spread * ones)
    order = choose_order(law.chol, law.skew, cells, prior.center) if reorder and dim > 1 else None
    axes = make_frame(law.chol, order).axes(cells, law.skew)
    if mixing.is_continuous:
        proposal, tilt = _fit_proposal(law, axes, prior)
    else:
        tilt = choose_tilt(axes, prior.center[None]) if dim > 1 else 0 * ones[None, None]
    posterior = jnp.stack([proposal.center - prior.center, proposal.spread, prior.spread])
    return RowPlan(order, tilt, posterior, shifts)
