"""`fit`: maximum likelihood with nothing to tune."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from qmix.data.boxes import Boxes, checked_data
from qmix.data.merge import thin
from qmix.data.pilot import PILOT_ROWS, Scan
from qmix.data.stream import Stream
from qmix.ecm.structure import AbstractStructure
from qmix.estimation import information
from qmix.estimation.allowance import Allowance
from qmix.estimation.chart import Chart, Point
from qmix.estimation.climb import MAX_PASSES, climb
from qmix.estimation.devices import Placement, placement_for
from qmix.estimation.host import as_seed, host_numerics
from qmix.estimation.hosts import exchange
from qmix.estimation.progress import Progress
from qmix.estimation.remote import own_rows, set_up_anywhere
from qmix.estimation.result import Fit
from qmix.estimation.sample import Sample
from qmix.estimation.setup import Setup
from qmix.estimation.verdict import judge
from qmix.families.base import AbstractFamily
from qmix.families.parameters import Parameters, with_values
from qmix.integrate.standard import split_thresholds

if TYPE_CHECKING:
    from optimistix import AbstractFixedPointSolver

_SUBSAMPLE_ROWS = 16_384


def _weight_scale(weights: np.ndarray) -> float:
    """Shares that sum to 1 would look like one row to every rule that counts information."""
    if not len(weights) or weights.min() >= 1:
        return 1.0
    return max(1.0, max(len(weights), 1000) / float(weights.sum()))


def _first_points(
    chart: Chart, total_rows: int, seed: int, progress: Progress, placement: Placement
) -> list[Point]:
    """The starts, improved on ever larger subsamples if the sample is large."""
    setup = chart.setup
    starts = [chart.point(values) for values in setup.starts]
    rows = max(_SUBSAMPLE_ROWS, 40 * chart.size)
    if setup.shape_chart.free:  # a shape has no good start, so even a small subsample pays
        rows = min(rows, max(total_rows // 6, 8 * chart.size, 1024))
    alone = dataclasses.replace(placement, hosts=1)
    for size, least_ratio in ((rows, 4), (max(PILOT_ROWS, 4 * rows), 8)):
        if total_rows < least_ratio * size:
            break
        thinned = thin(setup.data, min(size, setup.data.rows - 1))
        sample = Sample(thinned, starts[-1], seed + 1, progress, alone)
        summit = climb(Allowance(sample, accuracy=1.0, is_rough=True), starts, [], max_passes=12)
        if summit.singular is not None or summit.limits.any():
            break
        starts = [summit.point]
    return starts


def describe(point: Point, **outcome: Any) -> Fit:
    chart, values = point.chart, point.reported()
    setup, data = chart.setup, chart.setup.data
    return Fit(
        model=with_values(setup.template.family, values),
        thresholds=split_thresholds(values.get("thresholds"), data.cuts),
        coef=values.get("coef", np.zeros((0, data.dim))),
        loadings=values.get("loadings"),
        parameter_count=chart.free_count,
        names=data.names,
        covariate_names=data.covariate_names,
        levels=data.levels,
        is_complex=data.is_complex,
        structure=setup.structure,
        fixed=setup.fixed,
        **outcome,
    )


def _estimate(
    setup: Setup,
    own: Boxes | Scan | None,
    allow: Callable[[Sample], Allowance],
    solver: Any,
    seed: int,
    progress: Progress,
    placement: Placement,
) -> Fit:
    data, trace = setup.data, progress.trace
    scale = 1.0 if isinstance(own, Scan) else _weight_scale(data.weights)
    setup.data = data.replace(weights=data.weights * scale)
    chart = Chart(setup)
    if not data.rows:
        nothing = dict.fromkeys(
            ("log_likelihood", "log_likelihood_error", "integration_error", "rows"), 0.0
        )
        outcome = {
            "status": "not_identified",
            "notes": setup.faults,
            "steps": 0,
            "trace": np.zeros(0),
        }
        return describe(chart.point(setup.starts[0]), **nothing, **outcome)

    if solver is not None and not setup.hopeless:
        from qmix.estimation.by_ecm import run_ecm  # optimistix is slow to import

        setup.starts = [run_ecm(setup, solver, seed, progress)]
    whole = setup.data if own is None else own_rows(own, setup, scale)
    total_rows = sum(int(part["rows"]) for part in exchange(placement.hosts, rows=whole.rows))
    starts = _first_points(chart, total_rows, seed, progress, placement)
    if isinstance(own, Scan):
        progress.passes = 1  # only passes over the stream count, and the scan was one
    sample = Sample(whole, starts[-1], seed, progress, placement)
    allowance = allow(sample)
    summit = climb(allowance, starts, trace, 0 if setup.hopeless else MAX_PASSES)
    steps, rows = progress.passes, float(data.weights.sum())
    if own is not None:
        # From here on one host may work alone, and the stream may be gone.
        level, rows = sample.level, float(f"{sample.weight / scale:.12g}")
        sample = sample.stand_in(setup.data, summit.point)
        sample.level = level

    status, notes, uncertainty = "not_identified", setup.faults, None
    if not setup.hopeless:
        flat = information.flat_directions(sample, summit)
        status, notes = judge(summit, flat, allowance.accuracy)

        def measure() -> information.Uncertainty:
            with host_numerics(data.dim):
                return information.measure(sample, summit, flat, scale)

        uncertainty = None if summit.is_spike else measure
    return describe(
        summit.point,
        log_likelihood=float(summit.log_likelihood / scale),
        log_likelihood_error=float(summit.reading.log_likelihood_error / scale),
        integration_error=summit.integration_error,
        status=status,
        notes=notes + setup.notes,
        steps=steps,
        trace=np.array(trace) / scale,
        rows=rows,
        uncertainty=uncertainty,
        is_quick=uncertainty is None or information.is_quick(sample),
    )


def check_accuracy(accuracy: float) -> None:
    if not (accuracy > 0 and math.isfinite(accuracy)):
        raise ValueError(f"accuracy must be a positive number of standard errors, not {accuracy}.")


def estimate(
    family: Any,
    data: Boxes | Stream,
    *,
    fixed: Any = None,
    covariates: Any = None,
    structure: AbstractStructure | None = None,
    accuracy: float = 0.1,
    solver: "AbstractFixedPointSolver | None" = None,
    key: PRNGKeyArray | int | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
    likelihood_accuracy: float = math.inf,
) -> Fit:
    """`fit` without its warning, and with a goal for the log-likelihood's error."""
    if not isinstance(data, Stream):
        data = checked_data(data, covariates)
    elif covariates is not None:
        raise ValueError("A stream takes no covariates. Read the rows with qmix.read instead.")
    check_accuracy(accuracy)
    seed, placement = as_seed(key), placement_for(mesh)
    allow = functools.partial(Allowance, accuracy=accuracy, likelihood_accuracy=likelihood_accuracy)
    with host_numerics(data.dim), contextlib.closing(Progress(progress, [])) as bar:
        setup, own = set_up_anywhere(family, data, fixed, structure, placement.hosts)
        return _estimate(setup, own, allow, solver, seed, bar, placement)


def fit(
    family: type[AbstractFamily] | AbstractFamily | Parameters,
    data: Boxes | Stream,
    *,
    fixed: Mapping[str, Any] | Sequence[str] | None = None,
    covariates: Any = None,
    structure: AbstractStructure | None = None,
    accuracy: float = 0.1,
    solver: "AbstractFixedPointSolver | None" = None,
    key: PRNGKeyArray | int | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
) -> Fit:
    """Fits a family to boxes by maximum likelihood.

    Args:
        family: A family's class, or an instance to start from.
        data: `Boxes`, `Ordinal`, a `Stream`, or what `from_frame` and `read` return.
        fixed: Values to hold, as in `{"loc": 0.0, "df": 3}`. NaN leaves an entry free. With an
            instance to start from, a list of names holds its values.
        covariates: Shape (rows, count), without an intercept. A row's location is then
            `loc + covariates @ coef`.
        structure: `Diagonal()`, `Factor(k)` or `Toeplitz()`. By default the scatter is free.
        accuracy: The largest root mean square distance to the exact maximum, in standard errors.
        solver: `Squarem()` or `PlainIteration()` climbs by ECM first. The default, scoring steps
            alone, reaches the same maximum sooner.
        key: Shifts the integration points. The same key gives the same answer.
        progress: Whether to show a bar. By default, on a terminal once the fit has taken 2 s.
        mesh: Devices to share the rows. If it spans processes, each makes this call with its own
            rows, and all get the same result.

    Raises:
        ValueError: If the input cannot be fitted. The message names the row or column.
    """
    return estimate(
        family,
        data,
        fixed=fixed,
        covariates=covariates,
        accuracy=accuracy,
        solver=solver,
        key=key,
        progress=progress,
        structure=structure,
        mesh=mesh,
    ).warned()
