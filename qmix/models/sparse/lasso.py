"""The L1 fit: ECM, whose weighted least-squares step is solved by FISTA.

The same code runs in NumPy on the host, and in JAX under a transformation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from qmix.models.sparse.channel import GAIN, LOC, SCATTER, SKEW, Reading
from qmix.models.sparse.matrix import Matrix, TracedMatrix
from qmix.models.sparse.problem import Problem
from qmix.special.arrays import Numbers, namespace

MAX_STEPS = 300
_MAX_FISTA_STEPS = 300
_LEAST_BLEND = 1e-4
_NEGLIGIBLE_GAIN = 2e-3
_LEAST_SCATTER = 1e-8


class Lasso(NamedTuple):
    """The state of the fit, in standard units.

    Attributes:
        image: A x.
        gradient: That of the log-likelihood in x.
        blend: 1 gives the weights of ECM, which cannot lose; 0 gives Newton's, which are faster.
        lipschitz: FISTA's bound on the curvature, per unit of weight.
        error: The worst violation of the optimality conditions, in standard errors.
    """

    x: Numbers
    image: Numbers
    reading: Reading
    gradient: Numbers
    blend: Numbers
    lipschitz: Numbers
    steps: Numbers
    trace: Numbers
    error: Numbers
    is_noise_settled: Numbers

    @property
    def converged(self) -> Numbers:
        return self.is_noise_settled & (self.error <= _tolerance(self.x))

    @property
    def has_no_noise(self) -> Numbers:
        return self.reading.point[SCATTER] < np.log(_LEAST_SCATTER) + 1e-3


def _tolerance(x: Numbers) -> float:
    return 1e-7 if x.dtype == np.float64 else 2e-4


class _Fista(NamedTuple):
    point: tuple
    ahead: tuple
    momentum: Numbers
    lipschitz: Numbers
    steps: Numbers
    violation: Numbers


def _repeat(condition: Callable, body: Callable, state: Any) -> Any:
    if namespace(state) is not np:
        return lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def _choose(condition: Numbers, chosen: Any, other: Any) -> Any:
    if (xp := namespace(condition)) is np:
        return chosen if condition else other
    return jax.tree.map(lambda a, b: xp.where(condition, a, b), chosen, other)


def _shrink(x: Numbers, by: Numbers) -> Numbers:
    return x - namespace(x).clip(x, -by, by)


def _violation(x: Numbers, gradient: Numbers, penalty: Numbers) -> Numbers:
    """How far the optimality conditions are from holding."""
    xp = namespace(x)
    return xp.abs(
        xp.where(x == 0, _shrink(gradient, penalty), gradient - penalty * xp.sign(x))
    ).max()


def _fista(
    matrix: Matrix | TracedMatrix, state: Lasso, weights: Numbers, penalty: Numbers, center: bool
) -> tuple[Numbers, Numbers, Numbers, Numbers]:
    """Minimises the surrogate, the intercept profiled out. Gives x, A x, its shift and the bound.

    A point is x, A x and the surrogate's gradient, all linear in x, so that extrapolating and
    backtracking take no further product.
    """
    xp, total = namespace(weights), weights.sum()
    level = weights / total * center

    def step(old: _Fista) -> _Fista:
        x, image, gradient = old.ahead
        rate = 1 / (old.lipschitz * total)
        moved = _shrink(x + rate * gradient, rate * penalty)
        change = matrix.times(moved - x)
        bend = matrix.adjoint(weights * (change - level @ change))
        curvature = bend @ (moved - x) / (total * ((moved - x) ** 2).sum() + 1e-30)
        point = moved, image + change, gradient - bend

        momentum = xp.where((moved - x) @ (moved - old.point[0]) < 0, 1, old.momentum)
        following = (1 + xp.sqrt(1 + 4 * momentum**2)) / 2
        ahead = tuple(a + (momentum - 1) / following * (a - b) for a, b in zip(point, old.point))
        violation = _violation(moved, point[2], penalty)
        taken = _Fista(point, ahead, following, 0.95 * old.lipschitz, old.steps + 1, violation)
        shorter = old._replace(lipschitz=1.3 * curvature, steps=old.steps + 1)
        return _choose(curvature <= old.lipschitz, taken, shorter)

    start = state.x, state.image, state.gradient
    violation = _violation(state.x, state.gradient, penalty)
    enough = xp.maximum(0.05 * violation, 0.1 * _tolerance(total) * xp.sqrt(total))
    end = _repeat(
        lambda now: (now.violation > enough) & (now.steps < _MAX_FISTA_STEPS),
        step,
        _Fista(start, start, xp.ones_like(total), state.lipschitz, 0, violation),
    )
    x, image, _ = end.point
    return x, image, level @ (state.image - image), end.lipschitz


def fit_lasso(
    matrix: Matrix | TracedMatrix,
    problem: Problem,
    penalty: Numbers,
    report: Callable[[float], None] | None = None,
) -> Lasso:
    """Maximises log-likelihood - penalty |signal|_1 over the signal and the free noise."""
    channel, start = problem.channel, problem.start
    xp, dtype, counts = namespace(start), start.dtype, channel.weights
    penalty = xp.asarray(penalty * problem.unit / matrix.scale, dtype)
    # In standard errors. A shape can drift for ever along a ridge, and gain nothing.
    has_shape = len(start) > SKEW + 1
    noise_tolerance = 1e-4 if dtype == np.float64 and not has_shape else 2e-2
    # The norm of x and the noise pull on each other, so the noise's step may also rescale x.
    free = channel.free | (np.arange(len(start)) == GAIN)
    # With the norm unknown, the penalty would use the shape to narrow the noise, and shrink x.
    free = free & ~((np.arange(len(start)) > SKEW) & problem.is_scale_free)
    free = free & free[SCATTER:].any()  # the intercept alone needs no step: it is profiled
    at_gain, at_loc = (xp.asarray(np.eye(len(start))[index], dtype) for index in (GAIN, LOC))

    def settle(old: Lasso, x: Numbers, image: Numbers, point: Numbers, ridge: Numbers) -> Lasso:
        """The E-step, and the CM-step of the noise."""
        reading = problem.with_free(free & ~old.is_noise_settled).improve(
            point, ridge, image, 0.0, _LEAST_SCATTER, penalty @ xp.abs(x)
        )
        gain, slope = xp.exp(reading.point[GAIN]), counts * reading.cells.slope
        gradient = matrix.adjoint(slope)
        by_intercept = xp.abs(slope.sum()) * problem.has_intercept
        error = xp.maximum(_violation(x, gradient, penalty), by_intercept)
        error /= xp.sqrt(counts @ reading.cells.precision)
        is_settled = xp.maximum(reading.error, error) <= noise_tolerance
        return old._replace(
            x=gain * x,
            image=gain * image,
            reading=reading._replace(point=reading.point * (1 - at_gain)),
            gradient=gradient,
            error=error,
            is_noise_settled=old.is_noise_settled | is_settled,
        )

    def step(old: Lasso) -> Lasso:
        cells, before = old.reading.cells, old.reading.objective
        newton = xp.maximum(cells.curvature, 0)
        weights = counts * (newton + old.blend * (cells.precision - newton))
        # What is left of the intercept's score belongs to its profile, not to x.
        left = counts @ cells.slope / weights.sum() * problem.has_intercept
        profiled = old._replace(gradient=old.gradient - left * matrix.adjoint(weights))
        x, image, shift, lipschitz = _fista(
            matrix, profiled, weights, penalty, problem.has_intercept
        )
        point = old.reading.point + (shift + left) * at_loc
        new = settle(old, x, image, point, old.reading.ridge)
        rounding = 16 * np.finfo(dtype).eps * (xp.abs(before) + counts.sum())
        is_better = (new.reading.objective >= before - rounding) | (old.blend >= 1)
        blend = xp.clip(old.blend * xp.where(is_better, 0.2, 10), _LEAST_BLEND, 1).astype(dtype)
        is_flat = has_shape & (new.reading.objective < before + _NEGLIGIBLE_GAIN)
        new = new._replace(is_noise_settled=new.is_noise_settled | is_flat)
        kept = _choose(is_better, new, old)
        objective = problem.log_likelihood(kept.reading.objective)
        if report:
            report(float(objective))
        return kept._replace(
            blend=blend,
            lipschitz=lipschitz,
            steps=old.steps + 1,
            trace=xp.where(np.arange(MAX_STEPS) >= old.steps, objective, old.trace),
        )

    x, image = (xp.zeros(size, dtype) for size in matrix.shape[::-1])
    one: Any = xp.ones((), dtype)
    blank = Lasso(x, image, one, x, one, one, 0, xp.zeros(MAX_STEPS, dtype), one, ~free.any())
    return _repeat(
        lambda now: (
            (now.steps == 0)
            | (
                ~now.converged
                & (now.steps < MAX_STEPS)
                & xp.isfinite(now.reading.objective)
                & ~problem.is_one_sided
                & ~(now.has_no_noise & problem.learns_scale)
            )
        ),
        step,
        settle(blank, x, image, start, one),
    )
