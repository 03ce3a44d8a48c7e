"""Damped quasi-Newton steps up the simulated likelihood of one sample."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from qmix.estimation.chart import Point
from qmix.estimation.curvature import WEAK, Curvature, Secants
from qmix.estimation.sample import Reading, Sample
from qmix.estimation.subspace import Vectors

_LARGEST_RADIUS = 4.0
_REPLAN_DISTANCE = 0.4
_NOISY = 0.3
"""An integration error, in standard errors, whose maximum may lie far off in some direction."""
_STRAIGHT = 0.5
"""A step is bent if its squared bend is more than this share of its squared length."""


class Step(NamedTuple):
    """A proposed move: `size` is that of the undamped step, in standard errors."""

    move: Vectors
    target: Point
    gain: float
    size: float
    is_damped: bool


class Ascent:
    """The state of a climb, and its moves.

    Attributes:
        here: The reading at the current point.
        limits: For each shape coordinate, -1 or 1 if it rests at a limit, and otherwise 0.
        gains: What each step gained since the points were last raised.
        spent: The work of all passes so far.
    """

    def __init__(self, sample: Sample, starts: list[Point], trace: list[float]):
        self.sample, self.chart, self.trace = sample, sample.chart, trace
        self.passes, self.spent = 0, 0.0
        self.radius = 1.0
        self.gains: list[float] = []
        self.limits = np.zeros(len(starts[0].shape), int)
        self.resting = starts[0].resting
        self.secants = Secants()
        self.previous_size = math.inf
        self.settle(starts[-1])
        if len(starts) > 1:
            # The user's start is kept unless it is so poor that scoring steps would crawl.
            automatic = self.here
            self.settle(starts[0])
            if not self.here.log_likelihood > automatic.log_likelihood - sample.weight:
                self.settle(automatic.point)
        if not self.here.is_finite:
            raise ValueError("The likelihood is zero at the start. Check the values in fixed.")

    def read(self, point: Point, with_information: bool) -> Reading:
        self.passes += 1
        self.spent += self.sample.work()
        return self.sample.read(point, with_information)

    def settle(self, point: Point, replan: bool = True) -> None:
        """Starts on a new objective: a new plan, or more points."""
        if replan:
            self.sample.plan(point)
            self.drift = np.zeros(self.chart.size)
        self.arrive(self.read(point, with_information=True))
        self.planned_error = self.here.log_likelihood_error

    def arrive(self, reading: Reading) -> None:
        self.here = reading
        if not reading.is_finite:
            return
        self.trace.append(reading.log_likelihood)
        at, (low, high) = self.chart.at["shape"], self.chart.setup.shape_chart.box
        side = (reading.point.shape >= high).astype(int) - (reading.point.shape <= low)
        # Near a limit the score is mostly noise, so only a clear pull inward frees the shape.
        limits = np.where(side * reading.score[at] > -0.02, side, 0)
        if reading.point.tangent:
            reading.point.tangent.release(reading.score[self.chart.at["scatter"]])
        self.space = reading.point.allowed_steps(self.chart.shape_axes[limits != 0])
        changed = (limits != self.limits).any() or (reading.point.resting != self.resting).any()
        self.limits, self.resting = limits, reading.point.resting
        if changed:
            self.secants = Secants()
        if reading.information is not None:
            self.curvature, self.staleness = Curvature(reading, self.space, self.sample), 0.0
        elif changed or reading.point.tangent:
            reading = dataclasses.replace(reading, information=self.curvature.information)
            self.curvature = Curvature(reading, self.space, self.sample)

    def _size(self, step: Vectors, score: Vectors) -> float:
        """A step's length in standard errors: over all parameters, or in one shape if longer."""
        curvature = self.curvature
        is_free = self.limits == 0
        is_weak = (curvature.values < WEAK) & ~curvature.flat & bool(len(self.limits))
        return max(
            math.sqrt(max(score @ step, 0) / max(self.chart.free_count, 1)),
            math.sqrt(curvature.mean_square(curvature.without(step, curvature.flat))),
            # The quadratic model is least to be trusted where the standard errors are wide.
            2 * float(np.linalg.norm((curvature.into(step) * np.sqrt(curvature.values))[is_weak])),
            *np.abs(step[self.chart.at["shape"]][is_free])
            / (2 * curvature.shape_deviations[is_free]),
        )

    def _bend(self, step: Vectors) -> float:
        """About how many standard errors a straight step strays from a shape's curved ridge."""
        return np.abs(step[self.chart.at["shape"]]).sum() ** 2 * math.sqrt(self.sample.weight)

    def _height_of_ridge(self, reading: Reading) -> float:
        """What the well-determined directions would add to the log-likelihood at a reading."""
        space = reading.point.allowed_steps(self.chart.shape_axes[self.limits != 0])
        score = space.project(reading.score)
        return float(score @ self.curvature.solve(score, 0.03 * self.sample.weight)) / 2

    def propose(self, awaits_points: bool) -> Step:
        """The next step. If more points will come, it leaves unresolved directions to them."""
        curvature, point = self.curvature, self.here.point
        score = self.space.project(self.here.score)
        # Along a flat direction, a slope no larger than its noise would only make the fit wander.
        idle = curvature.flat & (np.abs(curvature.into(score)) < 3 * curvature.noise + 1e-3)
        idle |= curvature.unresolved & awaits_points
        score = curvature.without(score, idle)

        def solve(damping: float) -> Vectors:
            step = self.secants.solve(score, curvature, damping)
            return self.space.project(curvature.without(step, idle))

        step, damping = solve(0.0), 0.0
        size = self._size(step, score)
        if (
            len(self.limits) and self.secants.pairs
        ):  # secants can overstate a weak curvature, and so hide a long way to go
            size = max(size, self._size(self.space.project(curvature.solve(score)), score))
        while np.linalg.norm(step) > self.radius or (target := point.moved(step)) is None:
            damping = max(1.5 * damping, 0.1 * curvature.values.min())
            step = solve(damping)
        room = point.tangent.room(step[self.chart.at["scatter"]]) if point.tangent else 1.0
        if room < 1:
            target = point.after(step := room * step).within_limits()
        step[self.chart.at["shape"]] = target.shape - point.shape
        gain = float((score + damping * step) @ step / 2) * (2 - room)
        return Step(step, target, gain, size, damping > 0 or room < 1)

    def take(self, step: Step) -> None:
        here, length = self.here, float(np.linalg.norm(step.move))
        shape = self.chart.at["shape"]
        self.staleness += length / math.sqrt(self.chart.dim) + 2 * np.abs(step.move[shape]).sum()
        trial = self.read(step.target, bool(self.staleness > 0.1))
        if not trial.is_finite:
            self.radius = length / 4
            return
        new_score = here.point.rebase(trial.score, trial.point)
        gain = trial.log_likelihood - here.log_likelihood
        by_scores = float((here.score + new_score) @ step.move / 2)
        if abs(gain - by_scores) < self.sample.rounding:
            gain = by_scores  # float32 resolves the scores better than the sum
        fall = self.space.project(here.score - new_score)
        is_bent = self._bend(step.move) ** 2 > _STRAIGHT * abs(step.move @ fall)
        if length > 0.7 or is_bent:
            self.secants = Secants()
        if not is_bent:
            self.secants.add(step.move, fall)
        elif abs(gain) < 1e-3 * self.sample.weight:
            # The step slid off the ridge, and the next will climb back: judge it by the ridge.
            gain += self._height_of_ridge(trial) - self._height_of_ridge(here)
        if gain <= 0:
            self.radius = length / 2.5
            self.gains.append(0.0)
            return
        if gain > 0.4 * step.gain:
            self.radius = min(max(self.radius, 2 * length), _LARGEST_RADIUS)
        elif is_bent and gain < 0.15 * step.gain:
            self.radius = length / 2  # no secant will mend an overshoot here
        self.previous_size = step.size
        self.arrive(trial)
        self.drift += step.move
        self.gains.append(gain)
        if self.sample.needs_plan and self._drifted():
            self.settle(trial.point)

    def _drifted(self) -> bool:
        change = self.chart.symmetric(self.drift[self.chart.at["scatter"]] * self.chart.root_two)
        distance = max(np.linalg.norm(change, 2), np.linalg.norm(self.drift[self.chart.linear]))
        # The plan follows the shape by itself, but only so far.
        distance = max(distance, np.abs(self.drift[self.chart.at["shape"]]).max(initial=0) / 5)
        is_noisier = self.here.log_likelihood_error > max(3 * self.planned_error, 0.05)
        return bool(distance > _REPLAN_DISTANCE) or is_noisier

    def is_lost_in_noise(self, step: Step) -> bool:
        """Whether a step would mostly fit the integration's noise, or the latest ones have."""
        if len(self.gains) >= 6 and sum(self.gains[-2:]) < self.here.log_likelihood_error:
            return True
        return self.curvature.integration_error(self.here) > max(step.size / 2, _NOISY)

    def remaining(self, step: Step) -> float:
        """The distance to this objective's maximum that will be left after the step."""
        rate = (
            0.5 if math.isinf(self.previous_size) else step.size / max(self.previous_size, 1e-300)
        )
        rate = min(max(rate, 0.15), 0.7)
        return step.size * rate / (1 - rate)

    def is_short(self, step: Step) -> bool:
        """Whether the step can be taken unevaluated."""
        is_straight = self._bend(step.move) < 0.5
        return not step.is_damped and is_straight and np.abs(step.move).max(initial=0) < 0.2

    def restart(self, step: Step, replan: bool) -> None:
        """Goes on after the points were raised, from beyond the step if that is short."""
        point = self.here.point
        self.settle(step.target if self.is_short(step) else point, replan)
        if not self.here.is_finite:
            self.settle(point)
        self.radius, self.gains = max(self.radius, 0.25), []
        self.previous_size = math.inf
