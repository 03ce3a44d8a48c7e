"""Fixed points with derivatives by the implicit function theorem."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Scalar

from qmix.special.arrays import varying_like
from qmix.special.sums import full_precision

Vector = Float[Array, " size"]

_MEMORY = 60


class FixedPoint(NamedTuple):
    value: Vector
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


def _solve_linear(operator: Callable[[Vector], Vector], target: Vector) -> Vector:
    """Minimal residuals, as in GMRES. Gives NaN, in its own lane under `vmap`, where it fails.

    This form (generalised conjugate residuals) applies the operator in one place. Library GMRES
    applies it in four, and each compiles a second derivative of the box integral.
    """
    size = jnp.abs(target).max()
    unit = target / jnp.where(size > 0, size, 1)
    tolerance = (1e-7 if target.dtype == jnp.float64 else 1e-4) * jnp.linalg.norm(unit)
    memory = min(len(target), _MEMORY)

    def step(state: tuple) -> tuple:
        solution, residual, directions, images, count = state
        direction = residual / jnp.linalg.norm(residual)
        image, images = operator(direction), images.at[count % memory].set(0)
        for _ in range(2):  # once leaves rounding behind
            overlaps = images @ image
            image, direction = image - overlaps @ images, direction - overlaps @ directions
        image, direction = jnp.stack([image, direction]) / jnp.linalg.norm(image)
        length = image @ residual
        return (
            solution + length * direction,
            residual - length * image,
            directions.at[count % memory].set(direction),
            images.at[count % memory].set(image),
            count + 1,
        )

    def goes_on(state: tuple) -> Array:
        return (jnp.linalg.norm(state[1]) > tolerance) & (state[4] < 5 * memory)

    empty = jnp.zeros_like(unit, shape=(memory, len(unit)))
    with full_precision():
        solution, residual, *_ = lax.while_loop(goes_on, step, (0 * unit, unit, empty, empty, 0))
    return jnp.where(jnp.linalg.norm(residual) <= 10 * tolerance, solution * size, jnp.nan)


def _iterate(
    function: Callable,
    solver: optx.AbstractFixedPointSolver,
    start: Vector,
    args: Any,
    max_steps: int,
) -> FixedPoint:
    tags, aux = frozenset(), jnp.zeros((), start.dtype)
    structures = jax.eval_shape(lambda: (start, aux))
    state, static = eqx.partition(
        solver.init(function, start, args, {}, *structures, tags), eqx.is_array
    )

    def step(carry: tuple) -> tuple:
        y, state, aux = solver.step(
            function, carry[0], args, {}, eqx.combine(carry[1], static), tags
        )
        is_done, result = solver.terminate(function, y, args, {}, state, tags)
        converged = is_done & (result == optx.RESULTS.successful)
        following = (y, eqx.filter(state, eqx.is_array), aux, is_done, converged, carry[5] + 1)
        return varying_like(following, start, args)

    first = varying_like((start, state, aux, False, False, jnp.int32(0)), start, args)
    y, state, aux, _, converged, steps = lax.while_loop(
        lambda c: ~c[3] & (c[5] < max_steps), step, first
    )
    state, result = eqx.combine(state, static), optx.RESULTS.successful
    y = solver.postprocess(function, y, aux, args, {}, state, tags, result)[0]
    return FixedPoint(y, converged & jnp.isfinite(y).all(), steps)


def fixed_point(
    function: Callable[[Vector, Any], tuple[Vector, Scalar]],
    solver: optx.AbstractFixedPointSolver,
    start: Vector,
    args: Any,
    max_steps: int,
) -> FixedPoint:
    """Solves y = function(y, args)[0]. Derivatives are NaN unless it converged.

    optimistix's own implicit adjoint raises on a failed lane, through a host callback, and gives
    an unconverged solve a plausible gradient. Its loop also fails the type check of `shard_map`.
    So the solver is stepped here.
    """
    value, converged, steps = _iterate(
        function, solver, *lax.stop_gradient((start, args)), max_steps
    )

    @jax.custom_jvp
    def attach(value: Vector, factor: Scalar, args: Any) -> Vector:
        return value

    @attach.defjvp
    def attach_jvp(primals: tuple, tangents: tuple) -> tuple[Vector, Vector]:
        _, factor, args = primals
        value = attach(*primals)
        push = jax.jvp(lambda args: function(value, args)[0], (args,), (tangents[2],))[1]
        jacobian = jax.linearize(lambda y: function(y, args)[0], value)[1]
        tangent = lax.custom_linear_solve(
            lambda v: v - jacobian(v), push, _solve_linear, _solve_linear
        )
        return value, factor * tangent

    factor = jnp.where(converged, 1, jnp.nan).astype(start.dtype)
    return FixedPoint(attach(value, factor, args), converged, steps)
