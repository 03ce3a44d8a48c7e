"""Plans: the choices that stay fixed while a box integral is differentiated or maximised."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from qmix.integrate.factor import choose_order, make_frame
from qmix.integrate.law import Cells, Law, Mixing
from qmix.integrate.walk import Axes, Points, Walk, walk
from qmix.special.quadrature import Proposal, locate
from qmix.special.sums import combine


class RowPlan(NamedTuple):
    """How each row is integrated. Any plan gives an unbiased mass; a good one a precise one.

    Attributes:
        order: The coordinates in walking order, or None for the order of the columns.
        tilt: The mean of each draw's normal before it is truncated.
        posterior: For log z: its posterior mean less the prior's, its posterior standard
            deviation, and the prior's.
        shifts: The random shift of the lattice.
    """

    order: Int[Array, "dim rows"] | None
    tilt: Float[Array, "dim rows"]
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


def _median_walk(axes: Axes, tilt: Float[Array, "dim rows"], log_z: Points) -> Walk:
    return walk(axes, tilt, jnp.full((len(tilt), *log_z.shape), 0.5, log_z.dtype), log_z)


def _choose_tilt(axes: Axes, log_z: Float[Array, " rows"]) -> Float[Array, "dim rows"]:
    """Seeks the tilt at which the log weight is flat in the draws (Botev's saddle point).

    There each coordinate is shifted by the pull of the intervals after it. The fixed-point
    iteration for this can diverge, so a row whose imbalance grows goes back and halves its step.
    """
    columns = axes.below.swapaxes(0, 1)

    def propose(tilt: Array) -> tuple[Array, Array]:
        slopes = _median_walk(axes, tilt, log_z[None]).log_mass_slopes
        pull = -slopes.shift[:, 0]
        stiffness = jnp.clip(slopes.scale[:, 0] + pull * pull, 0, 1)  # 1 - the draw's variance

        def step(pulls: Array, inputs: tuple) -> tuple[Array, tuple[Array, Array]]:
            position, column, old, own = inputs
            imbalance = combine(column, pulls) - old
            change = imbalance / (1 + (1 - own) * combine(column * column, stiffness))
            return pulls.at[position].add(-own * change), (change, (1 - own) * imbalance * change)

        inputs = (jnp.arange(len(tilt)), columns, tilt, stiffness)
        change, imbalance = lax.scan(step, pull, inputs, reverse=True)[1]
        return change, imbalance.sum(0)

    def sweep(state: tuple) -> tuple:
        tilt, change, imbalance, length, count = state
        trial = tilt + length * change
        new_change, new_imbalance = propose(trial)
        better = new_imbalance < imbalance
        return (
            jnp.where(better, trial, tilt),
            jnp.where(better, new_change, change),
            jnp.where(better, new_imbalance, imbalance),
            jnp.where(better, length, length / 2),
            count + 1,
        )

    zero = jnp.zeros_like(axes.cells.lower)
    start = (zero, zero, jnp.full_like(log_z, jnp.inf), jnp.ones_like(log_z), 0)
    return lax.while_loop(lambda state: (state[2].max() > 0.02) & (state[4] < 16), sweep, start)[0]


def plan_rows(
    law: Law, cells: Cells, shifts: UInt32[Array, "coordinates rows"] | None, *, reorder: bool
) -> RowPlan:
    law, cells = lax.stop_gradient((law, cells))
    mixing = law.mixing
    ones = jnp.ones_like(cells.lower[0])
    proposal = Proposal(mixing.center * ones, mixing.spread * ones)
    reorder = reorder and len(law.chol) > 1
    order = choose_order(law.chol, law.skew, cells, proposal.center) if reorder else None
    axes = make_frame(law.chol, order).axes(cells, law.skew)
    if mixing.is_continuous:
        level = jnp.zeros_like(cells.lower)
        proposal = locate(
            lambda s: _median_walk(axes, level, s).log_weight + mixing.log_density(s), proposal
        )
    posterior = jnp.stack([proposal.center - mixing.center, proposal.spread, mixing.spread * ones])
    tilt = _choose_tilt(axes, proposal.center) if len(law.chol) > 1 else 0 * ones[None]
    return RowPlan(order, tilt, posterior, shifts)
