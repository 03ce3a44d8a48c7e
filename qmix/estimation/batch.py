"""`fit_batch`: many independent problems of one shape."""

import collections
import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from qmix.data.boxes import Boxes, checked_data, kind_of
from qmix.data.merge import merge_problems, stack_problems
from qmix.ecm.constraints import free_scales
from qmix.ecm.structure import AbstractStructure
from qmix.estimation import together
from qmix.estimation.chart import Chart, Point
from qmix.estimation.devices import Placement, placement_for
from qmix.estimation.fit import check_accuracy, describe, estimate
from qmix.estimation.host import as_seed, host_numerics
from qmix.estimation.outcome import Criteria, FitWarning
from qmix.estimation.progress import Progress
from qmix.estimation.result import ComplexViews, Fit
from qmix.estimation.setup import Setup, as_float64, batch_starts, set_up
from qmix.estimation.tables import Grid, Printable, Report
from qmix.families.base import AbstractFamily
from qmix.families.names import name_of
from qmix.families.parameters import Values, values_of, with_values

_GROUP_ENTRIES = 2**21
"""About how many numbers of data, or of scores, the problems of a group hold together."""
_LARGEST_SIZE = 400
"""With more parameters than this, the cost of one problem hides that of `fit`'s own loop."""
_FIGURES = ("log_likelihood", "log_likelihood_error", "integration_error", "steps", "rows")


@dataclasses.dataclass(eq=False, repr=False)
class BatchFit(Criteria, ComplexViews, Printable, Sequence[Fit]):
    """The fits of a batch. Each attribute has the problems along its first axis.

    `batch[i]` is one problem's `Fit`. A problem that cannot be fitted at all has NaN estimates.

    Attributes:
        model: The family, with stacked fields.
        coef, loadings, status, notes, log_likelihood, log_likelihood_error, integration_error,
        steps, rows: As for `Fit`.
    """

    model: Any
    coef: np.ndarray
    loadings: np.ndarray | None
    is_complex: bool
    status: np.ndarray
    notes: list[list[str]]
    log_likelihood: np.ndarray
    log_likelihood_error: np.ndarray
    integration_error: np.ndarray
    steps: np.ndarray
    rows: np.ndarray
    parameter_count: np.ndarray
    _fits: list[Callable[[], Fit]]
    _errors: list[tuple[np.ndarray, Callable[[], Values]]]

    def __len__(self) -> int:
        return len(self.status)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._fits[index]
        return [fit() for fit in chosen] if isinstance(index, slice) else chosen()  # pyright: ignore

    @property
    def converged(self) -> np.ndarray:
        return self.status == "converged"

    @functools.cached_property
    def stderr(self) -> SimpleNamespace:
        """As for `Fit`, and computed on first use."""
        like = values_of(self.model) | {"coef": self.coef, "correlation": self.model.scatter}
        like |= {"hermitian_scatter": self.hermitian_scatter} if self.is_complex else {}
        like |= {} if self.loadings is None else {"loadings": self.loadings}
        errors = {name: np.full(value.shape, np.nan) for name, value in like.items()}
        for members, measure in self._errors:
            for name, error in measure().items():
                if name in errors:
                    errors[name][members] = error
        return SimpleNamespace(**errors)

    def report(self) -> Report:
        counts = collections.Counter(self.status.tolist())
        rows = [
            [status, str(count), ", ".join(map(str, np.flatnonzero(self.status == status)[:5]))]
            for status, count in counts.most_common()
        ]
        heading = f"{name_of(type(self.model))} fits to {len(self):,} problems"
        return [heading, Grid(["status", "problems", "the first"], rows)]


class _Collector:
    """Fits problems, and files what each gave."""

    def __init__(self, family: Any, data: Boxes, options: dict[str, Any], placement: Placement):
        self.family, self.data, self.options, self.placement = family, data, options, placement
        count = len(data.weights)
        rng = np.random.default_rng(options["key"])
        self.seeds = rng.integers(2**32, size=(count, 2), dtype=np.uint32)
        self.figures = {name: np.full(count, np.nan) for name in _FIGURES}
        self.figures |= {name: np.zeros(count, int) for name in ("steps", "parameter_count")}
        self.values: Values = {}
        self.template: Any = None
        self.status, self.notes = np.full(count, "converged", "U14"), [[] for _ in range(count)]
        self.fits: list[Any] = [None] * count
        self.errors: list[tuple[np.ndarray, Callable[[], Values]]] = []

    def _file(self, members: Any, model: Any, values: Values, figures: Mapping[str, Any]) -> None:
        self.template = model
        for name, value in values.items():
            if name not in self.values:
                shape = (len(self.status), *value.shape[np.ndim(members) :])
                self.values[name] = np.full(shape, np.nan, value.dtype)
            self.values[name][members] = value
        for name, column in self.figures.items():
            column[members] = figures[name]

    def _estimate(self, index: int, start: Any) -> Fit:
        return estimate(start, self.data.take(index), progress=False, **self.options)

    def refuse(self, index: int, cause: str) -> None:
        def fail() -> Fit:
            raise ValueError(f"Problem {index} has no fit. {cause}")

        self.status[index], self.notes[index], self.fits[index] = "not_identified", [cause], fail

    def alone(self, index: int) -> None:
        try:
            fit = self._estimate(index, self.family)
        except ValueError as error:
            return self.refuse(index, str(error))
        loadings = {} if fit.loadings is None else {"loadings": fit.loadings}
        self._file(index, fit.model, values_of(fit.parameters) | loadings, vars(fit))
        self.status[index], self.notes[index], self.fits[index] = fit.status, fit.notes, lambda: fit
        self.errors.append((np.array(index), lambda: vars(fit.stderr)))

    def _merged(self, members: np.ndarray) -> Boxes:
        data = merge_problems(as_float64(self.data.take(members)))
        return data.replace(kind=kind_of(data.is_exact, data.is_missing))

    def group(self, members: np.ndarray) -> None:
        """Climbs together the problems whose scales are pinned alike."""
        has_weight = np.asarray(self.data.weights[members]).any(1)
        for index in members[~has_weight]:
            self.refuse(index, "There are no rows to fit: every weight is 0.")
        members = members[has_weight]
        data = self._merged(members) if len(members) else self.data
        waiting = np.ones(len(members), bool)
        while waiting.any():
            first = int(waiting.argmax())
            options = (self.options["fixed"], self.options["structure"])
            try:
                setup = set_up(self.family, self.data.take(members[first]), *options)
            except ValueError:  # `alone` files the cause
                setup = None
            if (
                not setup
                or setup.faults
                or setup.form
                or not 0 < Chart(setup).free_count <= _LARGEST_SIZE
            ):
                waiting[first] = False
                self.alone(members[first])
                continue
            pinned, pivot = free_scales(values_of(setup.template), setup.fixed, data)
            alike = waiting & (pinned == setup.pinned).all(1)
            alike[first], waiting = True, waiting & ~alike
            waiting[first] = False
            is_counted = data.weights[:, 0] >= 1  # shares of rows need `fit`'s rescaling
            for index in members[alike & ~is_counted]:
                self.alone(index)
            if (alike := alike & is_counted).any():
                self._together(members[alike], data.take(alike), setup, pivot[alike])

    def _together(self, members: np.ndarray, data: Boxes, setup: Setup, pivot: np.ndarray) -> None:
        def chart_for(chosen: Any) -> Chart:
            return Chart(dataclasses.replace(setup, pivot=pivot[chosen]))

        try:
            with np.errstate(all="ignore"):  # a bad problem's NaN stays in its own row
                start = chart_for(slice(None)).point(batch_starts(setup, data, pivot))
                problems = together.Problems(data, start, self.seeds[members], self.placement)
                summits = together.climb_together(problems, start, self.options["accuracy"])
        except np.linalg.LinAlgError:  # NumPy fails a whole stack for one matrix: find it by halves
            if len(members) == 1:
                return self.alone(members[0])
            for half in np.array_split(np.arange(len(members)), 2):
                self._together(members[half], data.take(half), setup, pivot[half])
            return
        for index in members[~summits.is_ordinary]:
            self.alone(index)
        if not (kept := np.flatnonzero(summits.is_ordinary)).size:
            return
        point, level = Point(chart_for(kept), summits.vector[kept]), problems.level[kept]
        figures = summits._asdict() | {"rows": problems.weight}
        figures = {name: figures[name][kept] for name in _FIGURES}
        figures["parameter_count"] = point.chart.free_count
        members = members[kept]
        self._file(members, setup.template.family, point.reported(), figures)

        def fit_of(k: int) -> Fit:
            own = {name: figures[name][k].item() for name in _FIGURES}
            own |= {"status": "converged", "notes": list(setup.notes)}
            trace = np.array([own["log_likelihood"]])
            with host_numerics(setup.data.dim):
                fit = describe(Point(chart_for(kept[k]), point.vector[k]), trace=trace, **own)
            fit.uncertainty = lambda: self._estimate(members[k], fit.parameters)._measured()
            return fit

        def measure() -> Values:
            with host_numerics(setup.data.dim):
                again = together.Problems(
                    self._merged(members), point, self.seeds[members], self.placement
                )
                again.level = level
                return together.standard_errors(again, point)

        self.errors.append((members, measure))
        for k, index in enumerate(members):
            self.notes[index], self.fits[index] = list(setup.notes), functools.partial(fit_of, k)


def _groups(data: Boxes, placement: Placement) -> Iterator[np.ndarray]:
    count, entries = len(data.weights), max(data.rows * data.dim, 100 * data.dim**2, data.dim**4)
    size = max(_GROUP_ENTRIES * (1 if placement.widest == 1 else 8) // entries, 1)
    return iter(np.array_split(np.arange(count), -(-count // size)))


def fit_batch(
    family: type[AbstractFamily] | AbstractFamily,
    boxes: Boxes | Sequence[Boxes],
    *,
    fixed: Mapping[str, Any] | Sequence[str] | None = None,
    covariates: Any = None,
    structure: AbstractStructure | None = None,
    accuracy: float = 0.1,
    key: PRNGKeyArray | int | None = None,
    progress: bool | None = None,
) -> BatchFit:
    """Fits a family to each of many problems, as `fit` would.

    Args:
        boxes: Shape (problems, rows, dim), or a list of tables of any lengths.
        covariates: Shape (problems, rows, count).
        family, fixed, structure, accuracy, key, progress: As for `fit`, and the same for all.
    """
    result = estimate_batch(family, boxes, fixed, covariates, structure, accuracy, key, progress)
    if (troubled := np.flatnonzero(~result.converged)).size:
        first = troubled[0]
        warnings.warn(
            f"{len(troubled)} of {len(result)} problems did not converge. The status of problem "
            f"{first} is {result.status[first]}. {result.notes[first][0]}",
            FitWarning,
            2,
        )
    return result


def estimate_batch(
    family: Any,
    boxes: Boxes | Sequence[Boxes],
    fixed: Any = None,
    covariates: Any = None,
    structure: AbstractStructure | None = None,
    accuracy: float = 0.1,
    key: PRNGKeyArray | int | None = None,
    progress: bool | None = False,
) -> BatchFit:
    """`fit_batch` without its warning."""
    if isinstance(boxes, list | tuple) and boxes:
        boxes = stack_problems([checked_data(table) for table in boxes])
    if not isinstance(boxes, Boxes) or boxes.lower.ndim != 3:
        raise ValueError(
            "fit_batch needs qmix.Boxes of shape (problems, rows, dim), or a list of tables."
        )
    if boxes.is_ordinal.any():
        raise ValueError("fit_batch does not estimate thresholds. Fit ordinal data with fit.")
    check_accuracy(accuracy)
    data = jax.tree.map(
        np.asarray, boxes if covariates is None else boxes.with_covariates(covariates)
    )
    options = {"fixed": fixed, "structure": structure, "accuracy": accuracy, "key": as_seed(key)}
    found = _Collector(family, data, options, placement_for(None))
    with host_numerics(data.dim), contextlib.closing(Progress(progress, [])) as bar:
        for members in _groups(data, found.placement):
            found.group(members)
            bar((members[-1] + 1) / len(data.weights))
    if found.template is None:
        raise ValueError(f"No problem could be fitted. {found.notes[0][0]}")
    return BatchFit(
        with_values(found.template, found.values),
        found.values.get("coef", np.zeros((len(found.status), 0, data.dim))),
        found.values.get("loadings"),
        data.is_complex,
        found.status,
        found.notes,
        _fits=found.fits,
        _errors=found.errors,
        **found.figures,
    )
