"""Climbing the simulated likelihood by damped quasi-Newton steps, with the points that it needs."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from qmix.estimation.boundary import sits_on_spike, weakest_axis
from qmix.estimation.chart import Point, Vectors
from qmix.estimation.curvature import Curvature, Secants, project
from qmix.estimation.sample import Reading, Sample

MAX_PASSES = 300

_LEAST_WORK = 3e5
"""A pass this small costs less than the Python around it."""
_CHEAP_WORK = 2e6
_SPARE_WORK = 2.5e7
_LIKELIHOOD_GOALS = ((0.001, 6e6), (0.005, 6e6), (0.02, 6e6), (0.02, _SPARE_WORK))
"""Errors in the log-likelihood, and what a pass may cost to reach each without being asked."""
_ERROR_EXPONENT = 0.65
"""Errors fall about as this power of the points."""
_LARGEST_RADIUS = 4.0
_REPLAN_DISTANCE = 0.4
_PATIENCE = 15
_STRAIGHT = 0.5
_WEAK = 3.0


class Step(NamedTuple):
    """A proposed move: `size` is that of the undamped step, in standard errors."""

    move: Vectors
    target: Point
    gain: float
    size: float
    is_damped: bool


@dataclasses.dataclass
class Summit:
    """Where a climb ended.

    Attributes:
        point: One unevaluated step beyond `reading`, when that step is short.
        limits: For each shape coordinate, -1 or 1 if it ended at a limit, and otherwise 0.
        singular: The direction in which the scatter collapsed, if it did.
    """

    point: Point
    reading: Reading
    curvature: Curvature
    log_likelihood: float
    integration_error: float
    limits: np.ndarray
    singular: np.ndarray | None
    is_spike: bool
    finished: bool


class Climb:
    """One ascent on one sample. `run` does it."""

    def __init__(
        self,
        sample: Sample,
        starts: list[Point],
        accuracy: float,
        trace: list[float],
        likelihood_accuracy: float = math.inf,
    ):
        self.sample, self.chart, self.accuracy, self.trace = sample, sample.chart, accuracy, trace
        self.likelihood_accuracy = likelihood_accuracy
        self.passes, self.spent = 0, 0.0
        self.radius = 1.0
        self.gains: list[float] = []
        self.limits = np.zeros(len(starts[0].shape), int)
        self.tried_limits = np.zeros(len(self.limits), int)
        self.singular: np.ndarray | None = None
        self.secants = Secants()
        self.previous_size = math.inf
        while sample.is_simulated and sample.work(2 * sample.level) <= _LEAST_WORK:
            sample.level *= 2
        self.first_scale = starts[-1].standard.scale
        self._settle(starts[-1])
        if len(starts) > 1:
            # The user's start is kept unless it is so poor that scoring steps would crawl.
            automatic = self.here
            self._settle(starts[0])
            if not self.here.log_likelihood > automatic.log_likelihood - sample.weight:
                self._settle(automatic.point)
        if not self.here.is_finite:
            raise ValueError("The likelihood is zero at the start. Check the values in fixed.")

    def _read(self, point: Point, with_information: bool) -> Reading:
        self.passes += 1
        self.spent += self.sample.work()
        return self.sample.read(point, with_information)

    def _settle(self, point: Point, replan: bool = True) -> None:
        """Starts on a new objective: a new plan, or more points."""
        if replan:
            self.sample.plan(point)
            self.drift = np.zeros(self.chart.size)
        self._arrive(self._read(point, with_information=True))
        self.planned_error = self.here.log_likelihood_error

    def _arrive(self, reading: Reading) -> None:
        self.here = reading
        if not reading.is_finite:
            return
        self.trace.append(reading.log_likelihood)
        at, (low, high) = self.chart.at["shape"], self.chart.setup.shape_chart.box
        side = (reading.point.shape >= high).astype(int) - (reading.point.shape <= low)
        # Near a limit the score is mostly noise, so only a clear pull inward frees the shape.
        limits = np.where(side * reading.score[at] > -0.02, side, 0)
        self.held = reading.point.held_directions(self._limit_axes(limits))
        changed = (limits != self.limits).any()
        self.limits = limits
        if changed:
            self.secants = Secants()
        if reading.information is not None:
            self.curvature, self.staleness = Curvature(reading, self.held, self.sample), 0.0
        elif changed:
            reading = dataclasses.replace(reading, information=self.curvature.information)
            self.curvature = Curvature(reading, self.held, self.sample)

    def _size(self, step: Vectors, score: Vectors) -> float:
        """A step's length in standard errors: over all parameters, or in one shape if longer."""
        curvature = self.curvature
        axes = np.eye(len(self.limits), self.chart.size, self.chart.at["shape"].start)
        is_weak = (curvature.values < _WEAK) & ~curvature.flat & bool(len(self.limits))
        return max(
            math.sqrt(max(score @ step, 0) / max(self.chart.free_count, 1)),
            math.sqrt(curvature.mean_square(curvature.without(step, curvature.flat))),
            # The quadratic model is least to be trusted where the standard errors are wide.
            2 * float(np.linalg.norm((curvature.into(step) * np.sqrt(curvature.values))[is_weak])),
            *(abs(a @ step) / (2 * curvature.deviation(a)) for a in axes[self.limits == 0]),
        )

    def _bend(self, step: Vectors) -> float:
        """About how many standard errors a straight step strays from a shape's curved ridge."""
        return np.abs(step[self.chart.at["shape"]]).sum() ** 2 * math.sqrt(self.sample.weight)

    def _height_of_ridge(self, reading: Reading) -> float:
        """What the well-determined directions would add to the log-likelihood at a reading."""
        score = project(reading.score, reading.point.held_directions(self._limit_axes(self.limits)))
        return float(score @ self.curvature.solve(score, 0.03 * self.sample.weight)) / 2

    def _limit_axes(self, limits: np.ndarray) -> Vectors:
        return np.eye(len(limits), self.chart.size, self.chart.at["shape"].start)[limits != 0]

    def _propose(self) -> Step:
        curvature, point = self.curvature, self.here.point
        score = project(self.here.score, self.held)
        # Along a flat direction, a slope no larger than its noise would only make the fit wander.
        idle = curvature.flat & (np.abs(curvature.into(score)) < 3 * curvature.noise + 1e-3)
        score = curvature.without(score, idle)

        def solve(damping: float) -> Vectors:
            step = self.secants.solve(score, curvature, damping)
            return project(curvature.without(step, idle), self.held)

        step, damping = solve(0.0), 0.0
        size = self._size(step, score)
        if len(self.limits):  # secants can overstate a weak curvature, and so hide a long way to go
            size = max(size, self._size(project(curvature.solve(score), self.held), score))
        while np.linalg.norm(step) > self.radius or (target := point.moved(step)) is None:
            damping = max(1.5 * damping, 0.1 * curvature.values.min())
            step = solve(damping)
        step[self.chart.at["shape"]] = target.shape - point.shape
        return Step(step, target, float((score + damping * step) @ step / 2), size, damping > 0)

    def _take(self, step: Step) -> None:
        here, length = self.here, float(np.linalg.norm(step.move))
        shape = self.chart.at["shape"]
        self.staleness += length / math.sqrt(self.chart.dim) + 2 * np.abs(step.move[shape]).sum()
        trial = self._read(step.target, bool(self.staleness > 0.1))
        if not trial.is_finite:
            self.radius = length / 4
            return
        new_score = here.point.rebase(trial.score, trial.point)
        gain = trial.log_likelihood - here.log_likelihood
        by_scores = float((here.score + new_score) @ step.move / 2)
        if abs(gain - by_scores) < self.sample.rounding:
            gain = by_scores  # float32 resolves the scores better than the sum
        fall = project(here.score - new_score, self.held)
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
        self._arrive(trial)
        self.drift += step.move
        self.gains.append(gain)
        if self.sample.needs_plan and self._drifted():
            self._settle(trial.point)

    def _drifted(self) -> bool:
        change = self.chart.symmetric(self.drift[self.chart.at["scatter"]] * self.chart.root_two)
        distance = max(np.linalg.norm(change, 2), np.linalg.norm(self.drift[self.chart.linear]))
        # The plan follows the shape by itself, but only so far.
        distance = max(distance, np.abs(self.drift[self.chart.at["shape"]]).max(initial=0) / 5)
        is_noisier = self.here.log_likelihood_error > max(3 * self.planned_error, 0.05)
        return bool(distance > _REPLAN_DISTANCE) or is_noisier

    def _is_lost_in_noise(self) -> bool:
        """Whether the latest steps gained less than the log-likelihood's own error."""
        return len(self.gains) >= 6 and sum(self.gains[-2:]) < self.here.log_likelihood_error

    def _has_stalled(self) -> bool:
        """Whether many steps have gained next to nothing, as they do on the way to a boundary."""
        if len(self.gains) < _PATIENCE:
            return False
        gain = sum(self.gains[-_PATIENCE:])
        least, axis, _ = weakest_axis(self.here.point)
        if least < 1e-4 and gain < 0.03:
            self.singular = axis
        return gain < (0.01 if self.curvature.flat.any() else 1e-3) or self.radius < 1e-7

    def _remaining(self, step: Step) -> float:
        """The distance to this objective's maximum that will be left after the step."""
        rate = (
            0.5 if math.isinf(self.previous_size) else step.size / max(self.previous_size, 1e-300)
        )
        rate = min(max(rate, 0.15), 0.7)
        return step.size * rate / (1 - rate)

    @property
    def _tolerance(self) -> float:
        if self.is_rough or self.sample.work() > _CHEAP_WORK or self.sample.rows > 4096:
            return 0.4 * self.accuracy
        return min(0.03 * self.accuracy, 0.003 if self.sample.is_simulated else 1e-5)

    @property
    def _largest_pass(self) -> float:
        work = max(2e8, 1024 * self.sample.rows * self.chart.dim)
        return work * max(0.1 / self.accuracy, 1) ** 1.5

    @property
    def _budget(self) -> float:
        """The work after which a climb gives up. One that is known to be futile gets little."""
        return self._largest_pass * (1 if self.chart.setup.faults else 6)

    def _is_short(self, step: Step) -> bool:
        """Whether the step can be taken unevaluated."""
        is_straight = self._bend(step.move) < 0.5
        return not step.is_damped and is_straight and np.abs(step.move).max(initial=0) < 0.2

    def _wanted_level(self, error: float) -> float:
        """The level of points for the accuracy that was asked, or for more if that is cheap."""
        sample, level = self.sample, self.sample.level
        if not sample.is_simulated:
            return level

        def level_for(excess: float, exponent: float) -> float:
            return level * 2 ** math.ceil(min(math.log2(max(excess, 1)) / exponent, 20))

        wanted = level_for(error / (0.85 * self.accuracy), _ERROR_EXPONENT)
        uncertainty = self.here.log_likelihood_error
        wanted = max(wanted, level_for(uncertainty / self.likelihood_accuracy, _ERROR_EXPONENT))
        # Small problems converge faster, and get a log-likelihood good to the printed digits.
        is_flat = self.curvature.flat.any() and not self.curvature.unresolved
        for goal, affordable in _LIKELIHOOD_GOALS[: -1 if is_flat else None]:
            excess = max(error / (0.15 * self.accuracy), uncertainty / goal)
            if sample.work(generous := level_for(excess, 1)) <= affordable:
                wanted = max(wanted, generous)
        if self.curvature.unresolved and sample.work(4 * level) <= 2 * _SPARE_WORK:
            wanted = max(wanted, 4 * level)
        most = self._largest_pass
        if is_flat:  # the fit will not be called converged, so it is not worth a long wait
            most = max(_SPARE_WORK, 128 * sample.rows * self.chart.dim)
        wanted = min(wanted, 64 * level if sample.work(64 * level) <= _SPARE_WORK else 16 * level)
        while wanted > level and sample.work(wanted) > most:
            wanted /= 2
        return wanted if sample.work(wanted) > sample.work() else level

    def _raise_points(self, level: float, step: Step) -> None:
        sample = self.sample
        sample.level = level
        # An order for each row costs about as much as `dim` more points, and a second compilation.
        reorder = sample.options.reorder or (level >= 4 and sample.work() > _SPARE_WORK)
        replan = reorder != sample.options.reorder or level >= 4
        sample.options = sample.options._replace(reorder=reorder)
        point = self.here.point
        self._settle(step.target if self._is_short(step) else point, replan)
        if not self.here.is_finite:
            self._settle(point)
        self.radius, self.gains = max(self.radius, 0.25), []
        self.previous_size = math.inf

    def _try_shape_limits(self, step: Step, settled: bool) -> bool:
        """Jumps to a shape's limit once the data cannot tell it from here: steps would crawl."""
        chart, here = self.chart, self.here
        shapes, box = chart.setup.shape_chart, chart.setup.shape_chart.box
        for k in np.flatnonzero(self.limits == 0):
            shape, axis = (
                shapes.shapes[shapes.free[k]],
                np.eye(1, chart.size, chart.at["shape"].start + k)[0],
            )
            outward = here.point.shape[k] - shape.unconstrain(np.array(shape.start))
            side = int(np.sign(outward))
            heading = settled or side * (axis @ step.move) > 0.5
            if abs(outward) < 2 or not heading or self.curvature.deviation(axis) < 5:
                continue
            if self.tried_limits[k] >= (3 if settled else 2):
                continue
            self.tried_limits[k] += 1
            vector = here.point.vector.copy()
            vector[chart.at["shape"].start + k] = box[(side + 1) // 2, k]
            trial = self._read(Point(chart, vector), with_information=True)
            if not trial.is_finite:
                continue
            held = trial.point.held_directions(axis[None])
            curvature = Curvature(trial, held, self.sample)
            score = curvature.without(project(trial.score, held), curvature.flat)
            regained = min(score @ curvature.solve(score) / 2, 1.0)
            if trial.log_likelihood + regained > here.log_likelihood - 0.01 - self.sample.rounding:
                self._arrive(trial)
                self.previous_size = math.inf
                return True
        return False

    def _has_collapsed(self) -> bool:
        point = self.here.point
        change = np.log(point.standard.scale / self.first_scale)
        least, axis, _ = weakest_axis(point)
        if least < (1e-8 if self.sample.options.dtype == np.float32 else 1e-11):
            self.singular = axis
        elif np.abs(change).max() > 14:
            self.singular = (np.abs(change) > 10).astype(float)
        return self.singular is not None

    def _slides_to_singular(self) -> bool:
        """Quarters the least eigenvalue for as long as the likelihood does not fall."""
        least, axis, direction = weakest_axis(self.here.point)
        if least > 0.2 or self.chart.setup.faults or self.curvature.deviation(direction) < 0.5:
            return False
        best = self.here.log_likelihood
        while least > 1e-6 or self.singular is None:
            allowed = project(direction, self.held)
            target = self.here.point.moved(
                -0.75 / math.sqrt(2) * allowed / max(allowed @ direction, 1e-9)
            )
            if target is None:
                break
            trial = self._read(target, with_information=True)
            if not (trial.is_finite and trial.log_likelihood > best - 0.01):
                break
            self.singular, best = axis, max(best, trial.log_likelihood)
            self._arrive(trial)
            least, axis, direction = weakest_axis(target)
        return self.singular is not None

    def run(self, max_passes: int = MAX_PASSES, refine: bool = True) -> Summit:
        """Climbs until `accuracy` holds. Without `refine`, the points stay as they are."""
        self.is_rough = not refine
        while True:
            step = self._propose()
            stuck = self._has_stalled() or step.size < 0.2 * self._tolerance
            settled = stuck or (self._remaining(step) < self._tolerance and self._is_short(step))
            if self._has_collapsed() or self.passes >= max_passes or self.spent > self._budget:
                break
            if self.radius < 0.03 and sits_on_spike(self.here.point):
                break
            if self._try_shape_limits(step, settled):
                continue
            if refine and (settled or step.size < 0.1 or self._is_lost_in_noise()):
                level = self._wanted_level(self.curvature.integration_error(self.here))
                costly = self.sample.work(level) > _SPARE_WORK
                if (
                    (settled and level == self.sample.level)
                    or (costly and level > self.sample.level)
                ) and self._slides_to_singular():
                    break
                if level > self.sample.level:
                    self._raise_points(level, step)
                    continue
            if settled:
                break
            self._take(step)

        here, is_singular = self.here, self.singular is not None
        is_spike = sits_on_spike(here.point)
        leaps = settled and not is_singular and self._is_short(step)
        remaining = (
            0.0 if is_singular or is_spike else self._remaining(step) if leaps else step.size
        )
        return Summit(
            step.target if leaps else here.point,
            here,
            self.curvature,
            here.log_likelihood + (step.gain if leaps else 0.0),
            math.hypot(self.curvature.integration_error(here), remaining),
            self.limits,
            self.singular,
            is_spike,
            settled or is_singular or is_spike,
        )
