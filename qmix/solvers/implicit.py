"""Fixed points with derivatives by the implicit function theorem."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optimistix as optx
from jax import lax
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array, Bool, Float, Int, Scalar

Vector = Float[Array, " size"]


class FixedPoint(NamedTuple):
    value: Vector
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


def _solve_linear(operator: Callable[[Vector], Vector], target: Vector) -> Vector:
    """GMRES that gives NaN, in its own lane under `vmap`, where it fails."""
    tolerance = 1e-9 if target.dtype == jnp.float64 else 1e-5
    size = jnp.abs(target).max()
    unit = target / jnp.where(size > 0, size, 1)
    solution = gmres(
        operator,
        unit,
        tol=tolerance,
        restart=min(len(target), 60),
        maxiter=5,
        solve_method="incremental",
    )[0]
    solved = jnp.linalg.norm(operator(solution) - unit) <= 300 * tolerance * jnp.linalg.norm(unit)
    return jnp.where(solved, solution * size, jnp.nan)


def fixed_point(
    function: Callable[[Vector, Any], tuple[Vector, Scalar]],
    solver: optx.AbstractFixedPointSolver,
    start: Vector,
    args: Any,
    max_steps: int,
) -> FixedPoint:
    """Solves y = function(y, args)[0]. Derivatives are NaN unless it converged.

    optimistix's own implicit adjoint raises on a failed lane, through a host callback, and gives
    an unconverged solve a plausible gradient. So it only runs the loop.
    """
    solution = optx.fixed_point(
        function,
        solver,
        lax.stop_gradient(start),
        lax.stop_gradient(args),
        has_aux=True,
        max_steps=max_steps,
        throw=False,
    )
    converged = solution.result == optx.RESULTS.successful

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
    return FixedPoint(attach(solution.value, factor, args), converged, solution.stats["num_steps"])
