"""The climb of `fit`: step, watch for boundaries, and raise the points until `accuracy` holds."""

import dataclasses
import math

import numpy as np

from qmix.estimation.allowance import Allowance
from qmix.estimation.ascent import Ascent
from qmix.estimation.boundary import Lookout, sits_on_spike
from qmix.estimation.chart import Point
from qmix.estimation.curvature import Curvature
from qmix.estimation.sample import Reading

MAX_PASSES = 300


@dataclasses.dataclass
class Summit:
    """Where a climb ended.

    Attributes:
        point: One unevaluated step beyond `reading`, when that step is short.
        limits: For each shape coordinate, -1 or 1 if it ended at a limit, and otherwise 0.
        resting: Marks the unique variances of a factor model that ended at their floor.
        singular: The direction in which the scatter collapsed, if it did.
    """

    point: Point
    reading: Reading
    curvature: Curvature
    log_likelihood: float
    integration_error: float
    limits: np.ndarray
    resting: np.ndarray
    singular: np.ndarray | None
    is_spike: bool
    finished: bool


def climb(allowance: Allowance, starts: list[Point], trace: list[float], max_passes: int) -> Summit:
    sample = allowance.sample
    ascent = Ascent(sample, starts, trace)
    lookout = Lookout(ascent, starts[-1].standard.scale)
    while True:
        step = ascent.propose(allowance.awaits_points(ascent.curvature))
        tolerance = allowance.tolerance
        stuck = lookout.has_stalled() or step.size < 0.2 * tolerance
        settled = stuck or (ascent.remaining(step) < tolerance and ascent.is_short(step))
        is_spent = ascent.passes >= max_passes or ascent.spent > allowance.budget
        if lookout.has_collapsed() or is_spent:
            break
        if ascent.radius < 0.03 and sits_on_spike(ascent.here.point):
            break
        if lookout.jumps_to_limit(step, settled):
            continue
        if not allowance.is_rough and (settled or step.size < 0.1 or ascent.is_lost_in_noise(step)):
            level, here = allowance.wanted_level(ascent.here, ascent.curvature), ascent.here
            needs_points = level > sample.level
            # Near a singular scatter no number of points is enough, so look before paying.
            looks = allowance.is_costly(level) if needs_points else settled
            if looks and lookout.slides_to_singular():
                break
            if ascent.here is not here:
                continue
            if needs_points:
                ascent.restart(step, replan=allowance.grant(level))
                continue
        if settled:
            break
        ascent.take(step)

    here, is_spike = ascent.here, sits_on_spike(ascent.here.point)
    is_degenerate = lookout.singular is not None or is_spike
    leaps = settled and not is_degenerate and ascent.is_short(step)
    remaining = 0.0 if is_degenerate else ascent.remaining(step) if leaps else step.size
    return Summit(
        step.target if leaps else here.point,
        here,
        ascent.curvature,
        here.log_likelihood + (step.gain if leaps else 0.0),
        math.hypot(ascent.curvature.integration_error(here), remaining),
        ascent.limits,
        here.point.resting,
        lookout.singular,
        is_spike,
        settled or is_degenerate,
    )
