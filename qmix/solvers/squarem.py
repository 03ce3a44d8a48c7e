"""SQUAREM (Varadhan and Roland 2008) and plain iteration, as optimistix fixed-point solvers.

Each optimistix step is one evaluation of the map. So the map is compiled once, not three times,
and `max_steps` and `stats["num_steps"]` count evaluations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import optimistix as optx
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree, Scalar

Vector = Float[Array, " size"]

_FIRST, _SECOND, _STABILISE, _VERIFY = range(4)
_GROWTH = 4
_SHORTEST = 1.01


class _State(NamedTuple):
    phase: Int[Array, ""]
    origin: Vector
    """The latest accepted point at which the map was evaluated."""
    objective: Scalar
    """The objective there."""
    fallback: Vector
    """The latest plain iterate: where to go on from if an extrapolation fails."""
    step_length: Scalar
    longest: Scalar
    residual: Scalar
    converged: Bool[Array, ""]
    failed: Bool[Array, ""]

    @property
    def is_at_origin(self) -> Bool[Array, ""]:
        """Whether SQUAREM's latest step was taken from `origin`."""
        return (self.phase == _SECOND) | self.converged


def _is_objective(aux: Any) -> bool:
    return isinstance(aux, jax.Array) and aux.shape == () and jnp.issubdtype(aux, jnp.floating)


class _AbstractIteration(optx.AbstractFixedPointSolver):
    rtol: float | None = None
    atol: float | None = None
    norm: Callable[[PyTree], Scalar] = optx.max_norm

    def _is_close(self, point: Vector, image: Vector) -> Bool[Array, ""]:
        default = 1e-9 if point.dtype == jnp.float64 else 1e-5
        rtol, atol = (default if tol is None else tol for tol in (self.rtol, self.atol))
        change = image - point
        return self.norm(jnp.where(change == 0, 0, change / (atol + rtol * jnp.abs(image)))) < 1

    def init(
        self,
        fn: Callable,
        y: PyTree,
        args: Any,
        options: dict,
        f_struct: Any,
        aux_struct: Any,
        tags: Any,
    ) -> _State:
        point = ravel_pytree(y)[0]
        one, no = jnp.ones((), point.dtype), jnp.array(False)
        return _State(jnp.int32(_FIRST), point, one, point, one, one, one, no, no)

    def terminate(
        self, fn: Callable, y: PyTree, args: Any, options: dict, state: _State, tags: Any
    ) -> tuple[Bool[Array, ""], optx.RESULTS]:
        result = optx.RESULTS.where(state.failed, optx.RESULTS.nonfinite, optx.RESULTS.successful)
        return state.converged | state.failed, result

    def postprocess(
        self,
        fn: Callable,
        y: PyTree,
        aux: Any,
        args: Any,
        options: dict,
        state: _State,
        tags: Any,
        result: Any,
    ) -> tuple[Any, Any, dict]:
        return ravel_pytree(y)[1](state.fallback), aux, {}


@final
class PlainIteration(_AbstractIteration):
    """Applies the map until it stops moving. Tolerances are as for `Squarem`."""

    def step(
        self, fn: Callable, y: PyTree, args: Any, options: dict, state: _State, tags: Any
    ) -> tuple[Any, _State, Any]:
        mapped, aux = fn(y, args)
        point, image = ravel_pytree(y)[0], ravel_pytree(mapped)[0]
        failed = ~jnp.isfinite(image).all()
        fallback = jnp.where(failed, point, image)
        state = state._replace(
            origin=point,
            objective=aux.astype(point.dtype) if _is_objective(aux) else state.objective,
            fallback=fallback,
            converged=self._is_close(point, image),
            failed=failed,
        )
        return mapped, state, aux


def _nonnegative_length(origin: Vector, change: Vector, curve: Vector, length: Scalar) -> Scalar:
    """Shortens a step until origin + 2 length change + length^2 curve has no negative entry."""
    scale = jnp.maximum(origin, jnp.maximum(jnp.abs(change), jnp.abs(curve)))  # against underflow
    x, r, v = origin / scale, change / scale, curve / scale
    crossings = jnp.nan_to_num(x / (jnp.sqrt(r**2 - x * v) - r), nan=1.0, posinf=1.0)

    def negative(length: Scalar) -> Bool[Array, " size"]:
        return origin + 2 * length * change + length**2 * curve < 0

    def shorten(length: Scalar) -> Scalar:
        first = jnp.where(negative(length), crossings, length).min()
        # Short of the boundary, because EM never leaves a zero.
        return jnp.maximum(1, 1 + 0.99 * (jnp.minimum(first, length) - 1))

    length = lax.while_loop(lambda a: (a > _SHORTEST) & negative(a).any(), shorten, length)
    return jnp.where(length > _SHORTEST, length, 1)


@final
class Squarem(_AbstractIteration):
    """Squared extrapolation with the S3 step length, for slowly converging maps such as EM.

    If the map's auxiliary output is a floating scalar, it is taken to be the objective that the
    map increases, at the map's input. An extrapolation that lowers it is rejected. Without one,
    an extrapolation is rejected when its residual jumps. The map may return NaN for a point
    outside its domain.

    Args:
        rtol, atol: Stop when one application moves each entry by less than atol + rtol |y|.
            By default both are 1e-9 in float64 and 1e-5 in float32.
        norm: Combines the entries' scaled moves.
        slack: How far the objective may fall in a cycle. R's package uses 1.
        nonnegative: Shorten an extrapolation that would make an entry negative. Sums that the
            map keeps are kept anyway, so probability vectors then stay on the simplex.
    """

    slack: float = 0.0
    nonnegative: bool = False

    def step(
        self, fn: Callable, y: PyTree, args: Any, options: dict, state: _State, tags: Any
    ) -> tuple[Any, _State, Any]:
        mapped, aux = fn(y, args)
        (point, unravel), image = ravel_pytree(y), ravel_pytree(mapped)[0]
        phase, longest = state.phase, state.longest
        residual = jnp.linalg.norm(image - point)
        finite = jnp.isfinite(image).all()

        if _is_objective(aux):
            objective = aux.astype(point.dtype)
            rounding = 4 * jnp.finfo(aux.dtype).eps * jnp.abs(state.objective)
            worse = (phase == _VERIFY) & ~(objective >= state.objective - self.slack - rounding)
        else:
            objective = state.objective
            allowed = 1 + jnp.sqrt(jnp.mean(state.fallback**2)) + state.residual
            worse = (phase == _STABILISE) & (residual > allowed)
        rejected = (phase >= _STABILISE) & (worse | ~finite)
        begins = (phase == _FIRST) | ((phase == _VERIFY) & ~rejected)
        second = phase == _SECOND

        change = point - state.origin
        curve = image - point - change
        ratio = jnp.linalg.norm(change) / jnp.linalg.norm(curve)
        proposed = jnp.clip(jnp.nan_to_num(ratio, nan=1.0), 1, longest)
        if self.nonnegative:
            proposed = _nonnegative_length(
                state.origin, change, curve, jnp.where(second, proposed, 1)
            )
        length = jnp.where(second, proposed, state.step_length)
        leaps = second & (length > _SHORTEST)

        at_limit = length == longest
        longest = jnp.where(rejected & at_limit, jnp.maximum(1, longest / _GROWTH), longest)
        ends = (second & ~leaps) | ((phase == _VERIFY) & ~rejected)
        longest *= jnp.where(jnp.where(rejected, longest == 1, ends & at_limit), _GROWTH, 1)

        plain = begins | second
        following = jnp.select(
            [rejected, leaps],
            [state.fallback, state.origin + 2 * length * change + length**2 * curve],
            image,
        )
        stabilised = (phase == _STABILISE) & ~rejected
        converged = plain & self._is_close(point, image)
        state = _State(
            jnp.select([begins, leaps, stabilised], [_SECOND, _STABILISE, _VERIFY], _FIRST).astype(
                jnp.int32
            ),
            jnp.where(begins | converged, point, state.origin),
            jnp.where(begins | converged, objective, state.objective),
            jnp.where(plain & finite, image, state.fallback),
            length,
            longest,
            jnp.where(second, residual, state.residual),
            converged,
            plain & ~finite,
        )
        return unravel(following), state, aux
