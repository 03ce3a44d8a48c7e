"""How many points a climb gets, how closely it settles, and when it gives up.

All of it is counted in `Sample.work`, never in seconds, so that a fit can be repeated exactly.
"""

import dataclasses
import math

from qmix.estimation.curvature import FLAT, Curvature
from qmix.estimation.sample import Reading, Sample

_LEAST_WORK = 3e5
"""A pass this small costs less than the Python around it."""
_CHEAP_WORK = 2e6
_SPARE_WORK = 2.5e7
_LIKELIHOOD_GOALS = ((0.001, 6e6), (0.005, 6e6), (0.02, 6e6), (0.02, _SPARE_WORK))
"""Errors in the log-likelihood, and what a pass may cost to reach each without being asked."""
ERROR_EXPONENT = 0.65
"""Errors fall about as this power of the points."""


@dataclasses.dataclass
class Allowance:
    """The goals of one climb. A rough one only looks for a start, and keeps its points."""

    sample: Sample
    accuracy: float
    likelihood_accuracy: float = math.inf
    is_rough: bool = False

    def __post_init__(self) -> None:
        sample = self.sample
        while sample.is_simulated and sample.work(2 * sample.level) <= _LEAST_WORK:
            sample.level *= 2

    @property
    def tolerance(self) -> float:
        """How far from the simulated maximum a climb may stop, in standard errors."""
        sample = self.sample
        if not (self.is_rough or sample.is_simulated):
            return min(0.03 * self.accuracy, 1e-5 if sample.work() <= _SPARE_WORK else 0.003)
        if self.is_rough or sample.work() > _CHEAP_WORK or sample.rows > 4096:
            return 0.4 * self.accuracy
        return min(0.03 * self.accuracy, 0.003)

    @property
    def _largest_pass(self) -> float:
        work = max(2e8, 1024 * self.sample.rows * self.sample.chart.dim)
        return work * max(0.1 / self.accuracy, 1) ** 1.5

    @property
    def budget(self) -> float:
        """The work after which a climb gives up. One that is known to be futile gets little."""
        return self._largest_pass * (1 if self.sample.chart.setup.faults else 6)

    def awaits_points(self, curvature: Curvature) -> bool:
        """Whether noise hides a slope, and more points for it are affordable."""
        sample = self.sample
        if not curvature.unresolved.any() or sample.chart.setup.faults:
            return False
        return self.is_rough or sample.work() < sample.work(4 * sample.level) <= 4 * _SPARE_WORK

    def _shape_excess(self, reading: Reading, curvature: Curvature) -> float:
        """How much too noisy a shape is. A mean over many parameters would hide it."""
        chart, excess = self.sample.chart, 0.0
        shapes = chart.setup.shape_chart
        for k, travelled in enumerate(reading.point.shape - shapes.starts):
            axis = chart.shape_axes[k]
            deviation, allowed = curvature.deviation(axis), 2 * self.accuracy
            if not 1e-6 < deviation < FLAT**-0.5:
                continue  # at its limit, or not identified
            if abs(travelled) > 2 and deviation > 1:
                # It is about 1 / deviation standard errors from its limit: noise could do that.
                allowed = min(allowed, max(0.2 / deviation, 0.2 * self.accuracy))
            excess = max(excess, curvature.noise_along(axis, reading) / allowed)
        return excess

    def wanted_level(self, reading: Reading, curvature: Curvature) -> float:
        """The level of points for the accuracy that was asked, or for more if that is cheap."""
        sample, level = self.sample, self.sample.level
        if not sample.is_simulated:
            return level

        def level_for(excess: float, exponent: float) -> float:
            return level * 2 ** math.ceil(min(math.log2(max(excess, 1)) / exponent, 20))

        error = curvature.integration_error(reading)
        wanted = level_for(error / (0.85 * self.accuracy), ERROR_EXPONENT)
        uncertainty = reading.log_likelihood_error
        wanted = max(wanted, level_for(uncertainty / self.likelihood_accuracy, ERROR_EXPONENT))
        # Small problems converge faster, and get a log-likelihood good to the printed digits.
        is_flat = curvature.flat.any() and not self.awaits_points(curvature)
        for goal, affordable in _LIKELIHOOD_GOALS[: -1 if is_flat else None]:
            excess = max(error / (0.15 * self.accuracy), uncertainty / goal)
            if sample.work(generous := level_for(excess, 1)) <= affordable:
                wanted = max(wanted, generous)
        if self.awaits_points(curvature):
            wanted = max(wanted, 4 * level)
        wanted = max(wanted, level_for(self._shape_excess(reading, curvature), 1))
        most = self._largest_pass
        if is_flat:  # the fit will not be called converged, so it is not worth a long wait
            most = max(_SPARE_WORK, 128 * sample.rows * sample.chart.dim)
        wanted = min(wanted, 64 * level if sample.work(64 * level) <= _SPARE_WORK else 16 * level)
        while wanted > level and sample.work(wanted) > most:
            wanted /= 2
        return wanted if sample.work(wanted) > sample.work() else level

    def is_costly(self, level: float) -> bool:
        return self.sample.work(level) > _SPARE_WORK

    def grant(self, level: float) -> bool:
        """Raises the points, and says whether they are now worth a new plan."""
        sample = self.sample
        # An order for each row costs about as much as `dim` more points, and a second compilation.
        if level >= 4 and self.is_costly(level) and not sample.options.reorder:
            sample.options = sample.options._replace(reorder=True)
            level = max(level / 4, 2 * sample.level, 4)  # the order may do the rest
        sample.level = level
        return level >= 4
