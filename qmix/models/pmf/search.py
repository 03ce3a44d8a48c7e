"""Running many starts side by side. A lane whose start has finished takes the next one."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from qmix.estimation.progress import Progress
from qmix.models.options import compiled
from qmix.models.pmf.step import Classes, Problem, em_step

_BURST = 128


class Run(NamedTuple):
    """Where one start ended."""

    classes: Classes
    trace: np.ndarray
    steps: int
    converged: bool


class _Lanes(NamedTuple):
    point: Classes
    state: Any
    steps: Int[Array, " lanes"]


def _initial(solver: Any, point: Classes) -> _Lanes:
    state = solver.init(em_step, point, None, {}, None, None, frozenset())
    return _Lanes(point, state, jnp.int32(0))


@functools.partial(compiled, static_argnames="solver")
def _advance(
    solver: Any,
    problem: Problem,
    lanes: _Lanes,
    is_new: Bool[Array, " lanes"],
    is_busy: Bool[Array, " lanes"],
    length: Int[Array, ""],
) -> tuple[_Lanes, Float[Array, "burst lanes"], Array]:
    """Steps until a busy lane stops, or `length` times. Also gives the objectives on the way."""

    def restart(lane: _Lanes, is_new: Array) -> _Lanes:
        fresh = _initial(solver, lane.point)
        return jax.tree.map(functools.partial(jnp.where, is_new), fresh, lane)

    def step(lane: _Lanes) -> _Lanes:
        point, state, _ = solver.step(em_step, lane.point, problem, {}, lane.state, frozenset())
        return _Lanes(point, state, lane.steps + 1)

    def goes_on(carry: tuple) -> Array:
        lanes, _, count = carry
        return (count < length) & ~(is_busy & (lanes.state.converged | lanes.state.failed)).any()

    def step_all(carry: tuple) -> tuple:
        lanes, objectives, count = carry
        # For one lane, vmap only adds copies.
        lanes = jax.vmap(step)(lanes) if len(is_new) > 1 else lax.map(step, lanes)
        return lanes, objectives.at[count].set(lanes.state.objective), count + 1

    lanes = jax.vmap(restart)(lanes, is_new)
    objectives = jnp.zeros((_BURST, len(is_new)), lanes.state.objective.dtype)
    return lax.while_loop(goes_on, step_all, (lanes, objectives, jnp.int32(0)))


def _finished(lanes: _Lanes, lane: int, objectives: list[np.ndarray]) -> Run:
    rank = lanes.point.weights.shape[1]
    weights, factors = np.split(lanes.state.origin[lane].copy(), [rank])
    trace = np.concatenate(objectives)
    return Run(
        Classes(weights, factors.reshape(-1, rank)),
        trace[np.diff(trace, prepend=-np.inf) != 0],  # it changes once a cycle
        int(lanes.steps[lane]),
        bool(lanes.state.converged[lane]),
    )


def run_starts(
    problem: Problem,
    starts: list[Classes],
    solver: Any,
    *,
    width: int,
    max_steps: int,
    progress: Progress,
) -> list[Run]:
    """Runs `width` starts at a time. Each result is the same as if its start ran alone."""
    shapes = jax.eval_shape(functools.partial(_initial, solver), starts[0])
    lanes = jax.tree.map(lambda leaf: np.zeros((width, *leaf.shape), leaf.dtype), shapes)
    problem = jax.device_put(problem)
    waiting = iter(range(len(starts)))
    running: dict[int, int] = {}
    objectives: list[list[np.ndarray]] = [[] for _ in starts]
    runs: dict[int, Run] = {}
    free: Iterable[int] = range(width)
    while len(runs) < len(starts):
        for lane, start in (added := dict(zip(free, waiting))).items():
            lanes.point.weights[lane], lanes.point.factors[lane] = starts[start]
            lanes.steps[lane] = 0
        running |= added
        is_new, is_busy = (np.isin(np.arange(width), list(chosen)) for chosen in (added, running))
        length = np.int32(min(_BURST, max_steps - lanes.steps[is_busy].max()))
        lanes, seen, count = jax.tree.map(
            np.array, _advance(solver, problem, lanes, is_new, is_busy, length)
        )
        for lane, start in running.items():
            objectives[start].append(seen[:count, lane])
        stopped = lanes.state.converged | lanes.state.failed | (lanes.steps >= max_steps)
        free = np.flatnonzero(is_busy & stopped).tolist()
        for lane in free:
            start = running.pop(lane)
            runs[start] = _finished(lanes, lane, objectives[start])
        progress(len(runs) / len(starts))
    return [runs[start] for start in range(len(starts))]
