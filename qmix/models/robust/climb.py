"""Running the EM map under SQUAREM until the objective stops rising."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from qmix.estimation.progress import Progress
from qmix.models.options import compiled
from qmix.models.robust.step import Problem, State, em_step
from qmix.solvers.squarem import Squarem

_SOLVER = Squarem(rtol=0.0, atol=1e-300)  # the objective decides when to stop
_BURST = 128
_WORK_IN_BURST = 1e10


class Climb(NamedTuple):
    state: State
    trace: np.ndarray
    components: np.ndarray
    """How many were left at each point of the trace."""
    steps: int
    converged: bool

    def then(self, following: "Climb") -> "Climb":
        return following._replace(
            trace=np.append(self.trace, following.trace),
            components=np.append(self.components, following.components),
            steps=self.steps + following.steps,
        )


class _Walker(NamedTuple):
    point: State
    solver: Any
    accepted: State
    steps: Int[Array, ""]
    calm_cycles: Int[Array, ""]

    @property
    def converged(self) -> Bool[Array, ""]:
        return (self.calm_cycles >= 2) | self.solver.converged


def _initial(point: State) -> _Walker:
    solver = _SOLVER.init(em_step, point, None, {}, None, None, frozenset())
    return _Walker(point, solver, point, jnp.int32(0), jnp.int32(0))


@compiled
def _advance(
    walker: _Walker, problem: Problem, tolerance: Array, length: Array
) -> tuple[_Walker, Float[Array, "burst 2"]]:
    """Takes up to `length` steps, and logs the objective and the components after each cycle."""
    fresh = _initial(walker.point)
    walker = jax.tree.map(lambda a, b: jnp.where(walker.steps == 0, a, b), fresh, walker)
    last = walker.steps + length

    def goes_on(carry: tuple[_Walker, Array]) -> Array:
        return (carry[0].steps < last) & ~carry[0].converged & ~carry[0].solver.failed

    def step(carry: tuple[_Walker, Array]) -> tuple[_Walker, Array]:
        (point, before, accepted, steps, calm), log = carry
        # The first residuals are too rough to settle the noise on.
        rounds = jnp.minimum(problem.rounds, 1 + jnp.minimum(steps, 100) ** 2)
        args = problem._replace(rounds=rounds)
        following, after, _ = _SOLVER.step(em_step, point, args, {}, before, frozenset())
        is_accepted = after.is_at_origin
        known, count = accepted.mixture.is_live.sum(), point.mixture.is_live.sum()
        accepted = jax.tree.map(lambda a, b: jnp.where(is_accepted, a, b), point, accepted)
        # Only a deletion or rounding can lower the objective. The start's is not comparable.
        is_calm = (after.objective - before.objective < tolerance) & (steps > 2) & (count == known)
        calm = jnp.where(is_accepted, (calm + 1) * is_calm, calm)
        entry = jnp.array([after.objective, count * is_accepted])
        log = log.at[steps + length - last].set(entry)
        return _Walker(following, after, accepted, steps + 1, calm), log

    return lax.while_loop(goes_on, step, (walker, jnp.zeros((_BURST, 2), problem.nodes.dtype)))


def climb(
    start: State, problem: Problem, tolerance: float, max_steps: int, progress: Progress
) -> Climb:
    """Stops once two cycles in a row gain less than the tolerance."""
    shapes = jax.eval_shape(_initial, start)
    walker = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)._replace(
        point=start
    )
    work = problem.values.size * (100 + start.left.mean.shape[1] ** 2)
    burst = int(np.clip(_WORK_IN_BURST / work, 1, _BURST))
    logs, steps, converged = [], 0, False
    while not converged and steps < max_steps:
        walker, log = _advance(walker, problem, tolerance, np.int32(min(burst, max_steps - steps)))
        solver, steps, calm = jax.device_get((walker.solver, walker.steps, walker.calm_cycles))
        if solver.failed:
            raise ValueError("The fit overflowed. Raise the ridge, or remove the largest entries.")
        converged = bool(walker._replace(solver=solver, calm_cycles=calm).converged)
        logs.append(np.asarray(log)[np.asarray(log)[:, 1] > 0])
        progress.trace.extend(logs[-1][-1:, 0])
        progress(1.0)
    trace, components = np.concatenate(logs).T
    return Climb(
        jax.device_get(walker.accepted), trace, components.astype(int), int(steps), converged
    )
