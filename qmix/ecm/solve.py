"""Iterating the ECM map to its fixed point, inside `jit`."""

from typing import Any, Generic, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Int, PRNGKeyArray, Scalar

from qmix.data.boxes import Boxes
from qmix.ecm.constraints import Fixed
from qmix.ecm.step import Problem, ecm_map, move_back, pose
from qmix.ecm.structure import AbstractStructure
from qmix.families.parameters import AnyModel, Values, family_of, values_of, with_values
from qmix.families.shape import Shape, shapes_of
from qmix.families.unconstrained import constrain_scatter, unconstrain_scatter
from qmix.integrate.rows import Plan, check_plan, make_plan
from qmix.solvers.implicit import fixed_point
from qmix.solvers.squarem import Squarem

_WARM_UP_STEPS = (3, 5, 8)


class Solution(NamedTuple, Generic[AnyModel]):
    """The fitted `model`, whether it `converged`, and the `steps` of the map that it took."""

    model: AnyModel
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


def _unconstrain(values: Values, scale: Array, shapes: dict[str, Shape]) -> Values:
    """Free of units, and such that any extrapolation is a positive definite scatter."""
    free = {name: values[name] / scale for name in ("loc", "coef", "skew") if name in values}
    free["scatter"] = unconstrain_scatter(values["scatter"], scale)
    return values | free | {name: shape.unconstrain(values[name]) for name, shape in shapes.items()}


def _constrain(free: Values, scale: Array, shapes: dict[str, Shape]) -> Values:
    values = {name: free[name] * scale for name in ("loc", "coef", "skew") if name in free}
    values["scatter"] = constrain_scatter(free["scatter"], scale)
    return free | values | {name: shape.constrain(free[name]) for name, shape in shapes.items()}


@eqx.filter_jit
def _warm_up(problem: Problem, key: PRNGKeyArray | None, points: int) -> tuple[Values, Plan]:
    """A few plain steps between new plans, so that the last plan is made near the solution."""
    arrays = lax.stop_gradient(problem._replace(held=None, form=None))
    problem = arrays._replace(held=problem.held, form=problem.form)
    model, data = problem[:2]

    def stage(values: Values, steps: Array) -> tuple[Values, Plan]:
        plan = make_plan(with_values(model, values), data, key=key, points=points)
        coarse = Plan(plan.rows, min(plan.points, 32))
        return lax.fori_loop(0, steps, lambda _, v: ecm_map(v, problem, coarse)[0], values), plan

    values, plans = lax.scan(stage, values_of(model), jnp.array([*_WARM_UP_STEPS, 0]))
    return values, jax.tree.map(lambda leaf: leaf[-1], plans)


@eqx.filter_jit
def _solve(
    problem: Problem,
    start: Values,
    plan: Plan,
    solver: optx.AbstractFixedPointSolver,
    max_steps: int,
) -> Solution:
    held, form = problem.held, problem.form
    shapes = {name: s for name, s in shapes_of(family_of(problem.model)).items() if not held[name]}
    scale = lax.stop_gradient(jnp.sqrt(jnp.diagonal(start["scatter"])))
    first, unravel = ravel_pytree(_unconstrain(start, scale, shapes))

    def decode(point: Array, model: Any, scale: Array) -> Values:
        values, given = _constrain(unravel(point), scale, shapes), values_of(model)
        return {name: jnp.where(held[name], given[name], values[name]) for name in given}

    def function(point: Array, args: tuple) -> tuple[Array, Scalar]:
        problem, plan, scale = args
        values = decode(point, problem.model, scale)
        stepped, log_likelihood = ecm_map(values, problem._replace(held=held, form=form), plan)
        return ravel_pytree(_unconstrain(stepped, scale, shapes))[0], log_likelihood

    args = (problem._replace(held=None, form=None), plan, scale)
    value, converged, steps = fixed_point(function, solver, first, args, max_steps)
    model = with_values(problem.model, decode(value, problem.model, scale))
    return Solution(model, converged, steps)


def solve(
    model: AnyModel,
    data: Boxes,
    plan: Plan | None = None,
    *,
    fixed: Fixed = (),
    unit_scale: Any = None,
    structure: AbstractStructure | None = None,
    solver: optx.AbstractFixedPointSolver | None = None,
    max_steps: int = 1000,
    key: PRNGKeyArray | None = None,
    points: int | None = None,
) -> Solution[AnyModel]:
    """Maximises the simulated likelihood by ECM, starting from `model`.

    Args:
        model, data, fixed, unit_scale, structure: As for `ecm_step`.
        plan: From `make_plan`. By default a few plain steps come first, and a plan is made there.
        solver: `Squarem()` by default.
        max_steps: The most evaluations of the map.
        key, points: For the default plan. Points default to between 64 and 4096, more for
            fewer rows.
    """
    problem, origin = pose(model, data, fixed, unit_scale, structure)
    start = values_of(problem.model)
    if plan is not None:
        check_plan(plan, data)
    elif data.kind != "cells":
        plan = Plan(None, 1)
    else:
        start, plan = _warm_up(problem, key, points or min(max(2**17 // data.rows, 64), 4096))
    solution = _solve(problem, start, plan, solver or Squarem(), max_steps)
    return solution._replace(model=move_back(solution.model, origin))
