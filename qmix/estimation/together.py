"""Climbing many small problems at once: one compiled program, and NumPy across the problems.

This climb knows only the ordinary case, a well-determined interior maximum. It gives up on any
other problem, which `fit` then takes alone.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from qmix.data.boxes import Boxes
from qmix.estimation.allowance import ERROR_EXPONENT
from qmix.estimation.chart import Point
from qmix.estimation.curvature import FLAT
from qmix.estimation.devices import Placement, program
from qmix.estimation.information import reported_slopes
from qmix.estimation.layout import Origin, Round, as_round, fill, share_out
from qmix.estimation.sample import Reading, choose_method, needs_plan, reading_at, request_at
from qmix.estimation.subspace import Vectors
from qmix.estimation.sweep import LANES, Batch, Options, Request, Sums, plan_batch, score_batch
from qmix.families.parameters import Values

_CPU_ROUND = 32
_MAX_PASSES = 40
_MAX_LEVEL = 64
_ORDINARY = 5.0
"""The least information in any whitened direction: below it a boundary may be near."""
_NOISE_SHARE, _CLIMB_SHARE = 0.5, 0.2
"""What integration and an unfinished climb may each use of `accuracy`."""
_REPLAN_DISTANCE = 0.6
_RADIUS = 0.5
_TINY_ROOT = 1e-9
_MEMORY = 3


def _plan_problem(_: None, own: tuple, options: Options) -> Any:
    standard, batch = own
    return plan_batch(standard, batch, options)


def _score_problem(_: None, own: tuple, options: Options) -> Sums:
    standard, shape, batch = own
    return score_batch(Request(standard, shape, shape[:0, :0], np.True_), batch, options)


def _dot(left: Vectors, right: Vectors) -> np.ndarray:
    return (left * right).sum(-1)


def _apply(matrices: np.ndarray, vectors: Vectors) -> Vectors:
    return (matrices @ vectors[..., None])[..., 0]


class Problems:
    """Merged rows of shape (problems, rows, dim) on the device, with their plans and points."""

    def __init__(self, data: Boxes, start: Point, seeds: np.ndarray, placement: Placement):
        self.chart, self.placement, self.count = start.chart, placement, len(start.vector)
        self.dtype, self.options = choose_method(data, start, placement)
        self.options = self.options._replace(
            reorder=self.options.reorder and _is_uneven(data, start)
        )
        self.is_simulated = data.kind == "cells" and data.dim > 1
        self.needs_plan = needs_plan(data.kind, start)
        self.origin = Origin.at(start.standard, data.is_ordinal, self.chart.design_root)
        self.log_jacobian = self.origin.log_jacobian(data)
        self.weight, self.weight_norm = data.weights.sum(1), np.linalg.norm(data.weights, axis=1)
        self.level, self.planned_at = np.ones(self.count), start.vector.copy()

        shared = [share_out(weights[weights > 0], self.is_simulated) for weights in data.weights]
        chunks = max(1 << (max(len(shares) for _, shares in shared) - 1).bit_length(), 4)
        index, rank, leads, shares = map(np.stack, zip(*(fill(*each, chunks) for each in shared)))
        rows = self.origin.rows(data).take((np.arange(self.count)[:, None], index))
        rows = as_round(
            rows.replace(weights=rows.weights * leads), rank, shares, self.count, self.dtype
        )

        entries = self.chart.size * (self.chart.size + 16 * LANES)
        size = _CPU_ROUND if placement.widest == 1 else placement.width(self.count, entries)
        ends = range(0, self.count, size)
        self.members = [np.minimum(np.arange(at, at + size), self.count - 1) for at in ends]
        self.rounds: list[Round] = []
        self.seeds = seeds
        for members in self.members:
            own = jax.tree.map(lambda leaf, members=members: leaf[members], rows)
            self.rounds.append(own.placed(placement))
        self.plans: list[Any] = [None] * len(self.rounds)

    def _requests(self, point: Point, active: np.ndarray) -> list[tuple[int, Request, np.ndarray]]:
        """For each round with an active problem: its number, its request, and who is active."""
        origin = self.origin._replace(
            linear=self.origin.linear[active], scale=self.origin.scale[active]
        )
        request = request_at(point, origin, True, self.dtype)._replace(
            thresholds=None, with_information=None
        )
        place = np.full(self.count, -1)
        place[active] = np.arange(len(active))
        found = []
        for number, members in enumerate(self.members):
            index, is_active = (
                place[members],
                (place[members] >= 0) & (np.diff(members, prepend=-1) > 0),
            )
            if is_active.any():
                found.append(
                    (
                        number,
                        jax.tree.map(lambda leaf, index=index: leaf[index], request),
                        is_active,
                    )
                )
        return found

    def plan(self, active: np.ndarray, changed: np.ndarray) -> None:
        """Plans the rounds of the `changed` problems anew. Others there get the plan they had."""
        if not self.needs_plan:
            return
        size = len(self.members[0])
        active = active[np.isin(active // size, changed // size)]
        run = program(
            _plan_problem, Options(self.options.reorder, dense=False), self.placement, summed=False
        )

        def plan(task: tuple[int, Request, np.ndarray]) -> None:
            number, request, is_active = task
            each = self.rounds[number]
            batch = Batch(each.rows, each.blocks(1) * is_active[:, None])
            self.plans[number] = jax.block_until_ready(run(None, (request.standard, batch)))

        point = Point(self.chart, self.planned_at[active])
        list(self.placement.map(plan, self._requests(point, active)))

    def read(self, point: Point, active: np.ndarray) -> Reading:
        run = program(
            _score_problem,
            self.options.for_scores(self.rounds[0].kind),
            self.placement,
            summed=False,
        )

        def score(task: tuple[int, Request, np.ndarray]) -> list[np.ndarray]:
            number, request, is_active = task
            each, members = self.rounds[number], self.members[number]
            blocks = each.blocks(self.level[members, None]) * is_active[:, None]
            batch = Batch(each.rows, blocks, each.ranks, self.plans[number], self.seeds[members])
            sums = run(None, (request.standard, request.shape, batch))
            return [np.asarray(part)[is_active] for part in sums]

        parts = zip(*self.placement.map(score, self._requests(point, active)))
        sums = Sums(*(np.concatenate(part, dtype=np.float64) for part in parts))  # pyright: ignore
        return reading_at(point, sums, self.log_jacobian[active])


def _is_uneven(data: Boxes, start: Point) -> bool:
    """Whether an order for each row pays, though problems this small have it for free in `fit`."""
    narrowest = np.diagonal(start.standard.law.chol, axis1=1, axis2=2).min(1)
    return bool(np.median(narrowest) < 0.35 or data.is_exact.any() or data.is_missing.mean() > 0.1)


def _inverse_root(
    point: Point, matrix: np.ndarray, filler: np.ndarray
) -> tuple[np.ndarray, Vectors]:
    """On the allowed steps: a matrix's least eigenvalue, and R with R'R its inverse."""
    constraints, projector = point.chart.constraints, np.eye(point.chart.size)
    matrix = np.nan_to_num(matrix, posinf=0, neginf=0)
    if len(constraints):
        rows = point.to_whitened(np.repeat(constraints[:, None], len(matrix), 1))
        held = np.linalg.qr(rows.transpose(1, 2, 0))[0]
        projector = projector - held @ held.mT
        matrix = projector @ matrix @ projector + filler[:, None, None] * held @ held.mT
    values, vectors = np.linalg.eigh(matrix)
    return values[:, 0], vectors.mT @ projector / np.sqrt(np.maximum(values, FLAT))[..., None]


def _mean_squares(point: Point, root: np.ndarray) -> np.ndarray:
    """M such that |step M|^2 is a step's mean square over the parameters, in standard errors."""
    size = point.chart.size
    natural = point.to_natural(np.repeat(np.eye(size)[:, None], len(root), 1)).swapaxes(0, 1)
    natural = natural[..., ~point.chart.is_held]
    return natural / np.sqrt(((root @ natural) ** 2).sum(1, keepdims=True) * natural.shape[-1])


def _with_secants(inverse: np.ndarray, steps: Vectors, falls: Vectors) -> np.ndarray:
    """BFGS updates by pairs along the second axis. A pair of zeros changes nothing."""
    for step, fall in zip(steps.swapaxes(0, 1), falls.swapaxes(0, 1)):
        if step.any():
            step = step * (_dot(step, fall) > 0)[:, None]
            step = step / np.where(step.any(1), _dot(step, fall), 1)[:, None] ** 0.5
            fall = fall / np.where(step.any(1), _dot(step, fall), 1)[:, None]
            pull = _apply(inverse, fall)
            half = step[:, :, None] * (step * (1 + _dot(fall, pull))[:, None] / 2 - pull)[:, None]
            inverse = inverse + half + half.mT
    return inverse


def _within(radius: float, step: Vectors, root: np.ndarray, score: Vectors) -> Vectors:
    """Damps the steps that are too long. Shortening them would leave only their weakest part."""
    along, variances = _apply(root, score), (root**2).sum(-1)
    damping = np.linalg.norm(score, axis=1, keepdims=True) / radius / 2**10
    while (is_long := np.linalg.norm(step, axis=1) > radius).any():
        damped = _apply(root.mT, along / (1 + (damping := 2 * damping) * variances))
        step = np.where(is_long[:, None], damped, step)
    return step


class Summits(NamedTuple):
    """Where each climb ended. Only the ordinary ones count."""

    is_ordinary: np.ndarray
    vector: Vectors
    log_likelihood: np.ndarray
    log_likelihood_error: np.ndarray
    integration_error: np.ndarray
    steps: np.ndarray


class _Climbs:
    """The state of every climb: its last accepted point, and the step from there being tried."""

    def __init__(self, problems: Problems, start: Point, accuracy: float):
        count, size = start.vector.shape
        self.problems, self.chart, self.accuracy = problems, start.chart, accuracy
        self.vector, self.height = start.vector.copy(), np.full(count, -np.inf)
        self.score, self.step, self.drift = np.zeros((3, count, size))
        self.steps, self.falls = np.zeros((2, count, _MEMORY, size))
        self.is_fresh = np.ones(count, bool)
        """Whether the plan or the points have changed since that point was read."""
        self.size, self.doubt = np.full(count, np.inf), np.zeros(count)
        height, doubt, error = np.zeros((3, count))
        self.summits = Summits(
            np.zeros(count, bool), start.vector.copy(), height, doubt, error, np.zeros(count, int)
        )

    def advance(self, active: np.ndarray) -> np.ndarray:
        """One pass. Returns the problems that need another."""
        problems, last = self.problems, Point(self.chart, self.vector[active])
        trial = last.after(self.step[active]).within_limits()
        self.drift[active] += self.step[active]
        far = np.linalg.norm(self.drift[active], axis=1) > _REPLAN_DISTANCE * self.chart.dim**0.5
        if (far := far & problems.needs_plan).any():
            problems.planned_at[active[far]], self.drift[active[far]] = trial.vector[far], 0
            problems.plan(active, active[far])
        reading = problems.read(trial, active)
        self.summits.steps[active] += 1

        is_fresh = self.is_fresh[active] | far
        rounding = 30 * np.finfo(problems.dtype).eps * self.chart.dim * problems.weight_norm[active]
        slack = rounding + is_fresh * 5 * (reading.log_likelihood_error + self.doubt[active])
        gains = (reading.log_likelihood > self.height[active] - slack) & np.isfinite(
            reading.score
        ).all(1)
        falls = self.score[active] - last.rebase(reading.score, trial)
        self._remember(active, falls, is_fresh)
        self.height[active[is_fresh]] = -np.inf  # it was measured on another objective
        retried = active[~gains]
        self.drift[retried] -= self.step[retried]
        self.step[retried] /= 3
        retried = retried[np.linalg.norm(self.step[retried], axis=1) > 1e-5]
        if not gains.all():
            parts = (np.asarray(part)[gains] for part in list(vars(reading).values())[1:])
            reading = Reading(Point(self.chart, trial.vector[gains]), *parts)  # pyright: ignore
        return (
            np.union1d(retried, self._propose(active[gains], reading)) if gains.any() else retried
        )

    def _remember(self, active: np.ndarray, falls: Vectors, is_fresh: np.ndarray) -> None:
        step, length = self.step[active], np.linalg.norm(self.step[active], axis=1)
        bend = np.abs(step[:, self.chart.at["shape"]]).sum(1) ** 4 * self.problems.weight[active]
        is_straight = (length < 0.7) & (bend < 0.5 * np.abs(_dot(step, falls)))
        counts = (
            is_straight
            & ~is_fresh
            & (_dot(step, falls) > 1e-4 * length * np.linalg.norm(falls, axis=1))
        )
        for memory, newest in ((self.steps, step), (self.falls, falls)):
            memory[active[counts]] = np.concatenate(
                [memory[active[counts], 1:], newest[counts, None]], 1
            )
            memory[active[~is_straight & ~is_fresh]] = 0

    def _propose(self, active: np.ndarray, reading: Any) -> np.ndarray:
        problems, point, accuracy = self.problems, reading.point, self.accuracy
        self.vector[active], self.height[active] = point.vector, reading.log_likelihood
        self.score[active], self.doubt[active] = reading.score, reading.log_likelihood_error
        least, root = _inverse_root(point, reading.information, problems.weight[active])
        inverse, measure = root.mT @ root, _mean_squares(point, root)
        # Old secants lie in old frames, and may point a little along what is held.
        allowed = root / np.maximum(np.linalg.norm(root, axis=-1, keepdims=True), _TINY_ROOT)
        steps, falls = (
            memory[active] @ allowed.mT @ allowed for memory in (self.steps, self.falls)
        )
        step = _apply(_with_secants(inverse, steps, falls), reading.score)
        gain = _dot(step, reading.score) / 2
        size = np.linalg.norm(_apply(measure.mT, step), axis=1)
        size = np.maximum(size, np.sqrt(2 * np.abs(gain) / self.chart.free_count))
        rate = np.clip(size / self.size[active], 0.15, 0.7)
        rate = np.where(np.isinf(self.size[active]), 0.5, rate)
        remaining, self.size[active] = size * rate / (1 - rate), size

        noise, bias = (part @ (inverse @ measure) for part in (reading.noise, reading.bias))
        bias_square = np.maximum((bias.sum(1) ** 2).sum(1) - (bias**2).sum((1, 2)), 0)
        error = np.sqrt((noise**2).sum((1, 2)) + bias_square)
        excess = np.maximum(error / (_NOISE_SHARE * accuracy), 1)
        needs_points = (excess > 1) & (size < 1.5)
        growth = 2 ** np.minimum(np.ceil(np.log2(excess) / ERROR_EXPONENT), 3)
        problems.level[active[needs_points]] *= growth[needs_points]
        self.is_fresh[active] = needs_points

        tolerance = accuracy * (_CLIMB_SHARE if problems.is_simulated else _CLIMB_SHARE / 10)
        settled = (remaining < tolerance) & ~needs_points & (np.abs(step).max(1) < 0.2)
        self.step[active] = _within(_RADIUS * self.chart.dim**0.5, step, root, reading.score)
        while not (safe := point.is_safe(self.step[active])).all():
            self.step[active[~safe]] = np.nan_to_num(
                self.step[active[~safe]] / 2, posinf=0, neginf=0
            )

        summits, done = self.summits, active[settled]
        summits.is_ordinary[done] = least[settled] > _ORDINARY
        summits.vector[done] = point.after(self.step[active]).vector[settled]
        summits.log_likelihood[done] = (reading.log_likelihood + gain)[settled]
        summits.log_likelihood_error[done] = reading.log_likelihood_error[settled]
        summits.integration_error[done] = np.hypot(error, remaining)[settled]
        narrowest = np.diagonal(point.standard.law.chol, axis1=1, axis2=2).min(1)
        is_hopeless = (
            (narrowest < 1e-3)
            | (least < np.where(size < 1, _ORDINARY / 5, FLAT))
            | (problems.level[active] > _MAX_LEVEL)
        )
        return active[~settled & ~is_hopeless]


def climb_together(problems: Problems, start: Point, accuracy: float) -> Summits:
    climbs, active = _Climbs(problems, start, accuracy), np.arange(problems.count)
    problems.plan(active, active)
    for _ in range(_MAX_PASSES):
        if len(active := climbs.advance(active)) == 0:
            break
    return climbs.summits


def standard_errors(problems: Problems, point: Point) -> Values:
    """From the observed information, by differences of the score: a pass for each parameter."""
    active, chart = np.arange(problems.count), point.chart
    problems.plan(active, active)
    base, length = problems.read(point, active), 0.01 if problems.dtype == np.float32 else 1e-4
    slopes = []
    for axis in np.eye(chart.size):
        # Held entries move too: they are projected out afterwards.
        target = Point(
            chart, point.vector + point.to_natural(np.tile(length * axis, (len(active), 1)))
        )
        slopes.append(
            (base.score - point.rebase(problems.read(target, active).score, target)) / length
        )
    observed = np.stack(slopes, 1)
    least, root = _inverse_root(point, (observed + observed.mT) / 2, problems.weight)
    if (noisy := least < _ORDINARY / 5).any():  # the outer product of scores stands in, as in `fit`
        assert base.information is not None
        root[noisy] = _inverse_root(point, base.information, problems.weight)[1][noisy]
    changes = [reported_slopes(point, direction) for direction in root.swapaxes(0, 1)]
    errors = {name: np.sqrt(sum(change[name] ** 2 for change in changes)) for name in changes[0]}
    held = chart.setup.held | {"correlation": np.eye(chart.dim, dtype=bool)}
    return {name: np.where(held[name], 0, error) for name, error in errors.items()}
