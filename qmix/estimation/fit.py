"""`fit`: maximum likelihood with nothing to tune."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from qmix.data.boxes import Boxes, checked_data
from qmix.data.merge import thin
from qmix.ecm.constraints import check_structure
from qmix.estimation import information
from qmix.estimation.allowance import Allowance
from qmix.estimation.chart import Chart, Point
from qmix.estimation.climb import MAX_PASSES, climb
from qmix.estimation.host import host_numerics
from qmix.estimation.progress import Progress
from qmix.estimation.result import Fit
from qmix.estimation.sample import Sample
from qmix.estimation.setup import Setup, set_up
from qmix.estimation.verdict import judge
from qmix.families.base import AbstractFamily
from qmix.families.parameters import Parameters, with_values
from qmix.integrate.standard import split_thresholds

if TYPE_CHECKING:
    from optimistix import AbstractFixedPointSolver

_SUBSAMPLE_ROWS = 16_384


def _seed(key: PRNGKeyArray | int | None) -> int:
    if key is None or isinstance(key, int | np.integer):
        return int(key or 0)
    words = np.asarray(jax.random.key_data(key)).ravel()
    return int.from_bytes(words.astype(">u4").tobytes())


def _weight_scale(weights: np.ndarray) -> float:
    """Shares that sum to 1 would look like one row to every rule that counts information."""
    if not len(weights) or weights.min() >= 1:
        return 1.0
    return max(1.0, max(len(weights), 1000) / float(weights.sum()))


def _first_points(chart: Chart, seed: int, progress: Progress) -> list[Point]:
    """The starts, improved on a subsample if the sample is large."""
    setup = chart.setup
    starts = [chart.point(values) for values in setup.starts]
    rows = max(_SUBSAMPLE_ROWS, 40 * chart.size)
    if setup.shape_chart.free:  # a shape has no good start, so even a small subsample pays
        rows = min(rows, max(setup.data.rows // 6, 8 * chart.size, 1024))
    if setup.data.rows < 4 * rows:
        return starts
    sample = Sample(thin(setup.data, rows), chart, starts[-1], seed + 1, progress)
    summit = climb(Allowance(sample, accuracy=1.0, is_rough=True), starts, [], max_passes=12)
    is_ordinary = summit.singular is None and not summit.limits.any()
    return [summit.point] if is_ordinary else starts


def _estimate(
    setup: Setup,
    accuracy: float,
    solver: Any,
    seed: int,
    show: bool | None,
    likelihood_accuracy: float,
) -> Fit:
    data = setup.data
    rows, scale = float(data.weights.sum()), _weight_scale(data.weights)
    setup.data = data.replace(weights=data.weights * scale)
    chart, trace = Chart(setup), []

    def describe(point: Point, log_likelihood: float, **outcome: Any) -> Fit:
        values = point.reported()
        return Fit(
            model=with_values(setup.template.family, values),
            thresholds=split_thresholds(values.get("thresholds"), data.cuts),
            coef=values.get("coef", np.zeros((0, data.dim))),
            log_likelihood=log_likelihood / scale,
            trace=np.array(trace) / scale,
            rows=rows,
            parameter_count=chart.free_count,
            names=data.names,
            covariate_names=data.covariate_names,
            levels=data.levels,
            **outcome,
        )

    if not data.rows:
        return describe(
            chart.point(setup.starts[0]),
            0.0,
            log_likelihood_error=0.0,
            integration_error=0.0,
            status="not_identified",
            notes=setup.faults,
            steps=0,
        )
    with contextlib.closing(Progress(show, trace)) as progress:
        if solver is not None and not setup.hopeless:
            from qmix.estimation.by_ecm import run_ecm  # optimistix is slow to import

            setup.starts = [run_ecm(setup, solver, seed, progress)]
        starts = _first_points(chart, seed, progress)
        sample = Sample(setup.data, chart, starts[-1], seed, progress)
        allowance = Allowance(sample, accuracy, likelihood_accuracy)
        summit = climb(allowance, starts, trace, 0 if setup.hopeless else MAX_PASSES)
        steps = progress.passes
        flat = (
            np.zeros((0, chart.size))
            if setup.hopeless
            else information.flat_directions(sample, summit)
        )
    status, notes = (
        ("not_identified", setup.faults) if setup.hopeless else judge(summit, flat, accuracy)
    )

    def measure() -> information.Uncertainty:
        with host_numerics(data.dim):
            return information.measure(sample, summit, flat, scale)

    return describe(
        summit.point,
        summit.log_likelihood,
        log_likelihood_error=summit.reading.log_likelihood_error / scale,
        integration_error=summit.integration_error,
        status=status,
        notes=notes + setup.notes,
        steps=steps,
        uncertainty=None if setup.hopeless or summit.is_spike else measure,
        is_quick=setup.hopeless or summit.is_spike or information.is_quick(sample),
    )


def estimate(
    family: Any,
    data: Boxes,
    *,
    fixed: Any = None,
    covariates: Any = None,
    accuracy: float = 0.1,
    solver: "AbstractFixedPointSolver | None" = None,
    key: PRNGKeyArray | int | None = None,
    progress: bool | None = None,
    likelihood_accuracy: float = math.inf,
) -> Fit:
    """`fit` without its warning, and with a goal for the log-likelihood's error."""
    data = checked_data(data, covariates)
    if not (accuracy > 0 and math.isfinite(accuracy)):
        raise ValueError(f"accuracy must be a positive number of standard errors, not {accuracy}.")
    seed = _seed(key)
    with host_numerics(data.dim):
        setup = set_up(family, data, fixed)
        return _estimate(setup, accuracy, solver, seed, progress, likelihood_accuracy)


def fit(
    family: type[AbstractFamily] | AbstractFamily | Parameters,
    data: Boxes,
    *,
    fixed: Mapping[str, Any] | Sequence[str] | None = None,
    covariates: Any = None,
    structure: None = None,
    accuracy: float = 0.1,
    solver: "AbstractFixedPointSolver | None" = None,
    key: PRNGKeyArray | int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fits a family to boxes by maximum likelihood.

    Args:
        family: A family's class, or an instance to start from.
        data: `Boxes`, `Ordinal`, or what `from_frame` and `read` return.
        fixed: Values to hold, as in `{"loc": 0.0, "df": 3}`. NaN leaves an entry free. With an
            instance to start from, a list of names holds its values.
        covariates: Shape (rows, count), without an intercept. A row's location is then
            `loc + covariates @ coef`.
        structure: Reserved for structured scatter. Must be None.
        accuracy: The largest root mean square distance to the exact maximum, in standard errors.
        solver: `Squarem()` or `PlainIteration()` climbs by ECM first. The default, scoring steps
            alone, reaches the same maximum sooner.
        key: Shifts the integration points. The same key gives the same answer.
        progress: Whether to show a bar. By default, on a terminal once the fit has taken 2 s.

    Raises:
        ValueError: If the input cannot be fitted. The message names the row or column.
    """
    check_structure(structure)
    return estimate(
        family,
        data,
        fixed=fixed,
        covariates=covariates,
        accuracy=accuracy,
        solver=solver,
        key=key,
        progress=progress,
    ).warned()
