"""`fit_pmf`: checks the input, runs the starts, and chooses the rank."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import optimistix as optx
from jax.typing import ArrayLike
from jaxtyping import PRNGKeyArray

from qmix.data.boxes import Boxes
from qmix.data.checks import check_weights
from qmix.estimation.host import host_numerics
from qmix.estimation.identify import list_columns
from qmix.estimation.outcome import Status
from qmix.estimation.progress import Progress
from qmix.models.options import check_count, generator
from qmix.models.pmf import cells, labels
from qmix.models.pmf.result import LowRankPMF, count_parameters
from qmix.models.pmf.search import Run, run_starts
from qmix.models.pmf.starts import given_start, random_start
from qmix.models.pmf.step import SMALLEST, Classes, Problem
from qmix.solvers.squarem import PlainIteration, Squarem

MAX_RANK = 1000
MAX_SIZE = 250_000_000
"""Of the rank times the distinct rows, or times the levels. A pass holds a few such arrays."""

_TOLERANCE = {"rtol": 0.0, "atol": 1e-7, "norm": optx.two_norm}
_SOLVERS = {"squarem": Squarem(nonnegative=True, **_TOLERANCE), "em": PlainIteration(**_TOLERANCE)}
_PATIENCE = 2
"""The search for a rank stops this far beyond the best."""


@dataclasses.dataclass
class _Task:
    """A table and the settings to fit it with, at any rank."""

    codes: labels.Codes
    weights: np.ndarray
    levels: labels.Levels
    names: tuple[str, ...] | None
    smoothing: float
    starts: int | None
    start: Any
    solver: Any
    max_steps: int
    key: Any
    progress: Progress

    def __post_init__(self) -> None:
        self.sizes = [len(column) for column in self.levels]
        self.cells = cells.pack(self.codes, self.weights, self.sizes)

    def check_rank(self, rank: Any) -> int:
        rank = check_count("rank", rank, MAX_RANK)
        if rank > len(self.codes):
            raise ValueError(
                f"The rank is {rank}, but the data have only {len(self.codes)} distinct rows."
            )
        if rank * max(len(self.codes), sum(self.sizes)) > MAX_SIZE:
            raise ValueError(
                f"The rank times the rows, or times the levels, is above {MAX_SIZE:,}. "
                "Lower the rank, or fit a sample."
            )
        return rank

    def _runs(self, rank: int) -> list[Run]:
        lookups = len(self.codes) * int(self.cells.groups)
        # While compiling takes longer than fitting, neighbouring ranks share a program.
        width = rank if lookups > 20_000 else 4 * math.ceil(rank / 4)
        if self.start is not None:
            starts = [given_start(self.start, self.sizes, rank)]
        else:
            count = self.starts or (
                1 if rank == 1 else min(max(5_000_000 // (lookups * rank), 8), 64)
            )
            rng = generator(self.key)
            starts = [random_start(rng, self.sizes, rank) for _ in range(count)]
        spare = (0, len(self.cells.variable) - sum(self.sizes)), (0, width - rank)
        runs = run_starts(
            Problem(self.cells, np.float64(self.smoothing), np.arange(width) < rank),
            [
                Classes(np.pad(weights, spare[1]), np.pad(factors, spare))
                for weights, factors in starts
            ],
            self.solver,
            width=4 if lookups <= 20_000 and self.start is None else 1,  # more overflow the cache
            max_steps=self.max_steps,
            progress=self.progress,
        )
        return sorted(runs, key=lambda run: -run.trace[-1])

    def _judge(self, runs: list[Run], rank: int) -> tuple[Status, list[str]]:
        causes: list[tuple[Status, str]] = []
        free, possible = count_parameters(self.sizes, rank), math.prod(self.sizes) - 1
        if free > possible:
            causes.append(
                (
                    "not_identified",
                    f"Rank {rank} has {free} parameters, but the table has only {possible} free "
                    "cells. The classes are not unique: lower the rank.",
                )
            )
        if len(empty := np.flatnonzero((self.codes < 0).all(0))):
            listed = list_columns(self.names, empty)
            causes.append(("not_identified", f"Nothing is observed in {listed}: taken as uniform."))
        if not runs[0].converged:
            causes.append(("max_steps", f"The best start still moved after {runs[0].steps} steps."))
        notes = [note for _, note in causes]
        if len(constant := np.flatnonzero(np.equal(self.sizes, 1))):
            listed = list_columns(self.names, constant)
            notes.append(f"There is one level in {listed}, which says nothing about the classes.")
        if len(runs) > 1 and runs[1].trace[-1] < runs[0].trace[-1] - 0.01:
            notes.append("Only one start reached this maximum. More starts may find a higher one.")
        return causes[0][0] if causes else "converged", notes

    def fit(self, rank: int) -> LowRankPMF:
        runs = self._runs(rank)
        status, notes = self._judge(runs, rank)
        solutions = []
        for (weights, factors), *_ in runs:
            order = np.argsort(-weights[:rank], kind="stable")
            solutions.append(Classes(weights[order], factors[: sum(self.sizes), order]))
        penalty = self.smoothing * np.log(np.maximum(solutions[0].factors, SMALLEST)).sum()
        return LowRankPMF(
            status=status,
            notes=notes,
            steps=runs[0].steps,
            trace=runs[0].trace,
            solutions=solutions,
            start_objectives=np.array([run.trace[-1] for run in runs]),
            start_steps=np.array([run.steps for run in runs]),
            log_likelihood=float(runs[0].trace[-1] - penalty),
            rows=float(self.weights.sum()),
            smoothing=self.smoothing,
            levels=self.levels,
            names=self.names,
            bic_by_rank={},
        )


def _best_by_bic(task: _Task, rank: Any) -> LowRankPMF:
    is_open = str(rank) in ("None", "bic")
    if is_open:
        ranks = range(1, min(len(task.codes), MAX_RANK) + 1)
    else:
        ranks = sorted(set(map(task.check_rank, rank if np.ndim(rank) == 1 else [rank])))
    if not ranks or (task.start is not None and (is_open or len(ranks) > 1)):
        raise ValueError("Give one rank with a start, and at least one rank without.")
    best = task.fit(task.check_rank(ranks[0]))
    scores = {best.rank: best.bic}
    for candidate in ranks[1:]:
        if is_open and candidate > best.rank + _PATIENCE:
            break
        result = task.fit(task.check_rank(candidate))
        scores[candidate] = result.bic
        best = result if result.bic < best.bic else best
    return dataclasses.replace(best, bic_by_rank=scores)


def _row_weights(table: Any, weights: Any, rows: int) -> np.ndarray:
    if weights is None:
        weights = table.weights if isinstance(table, Boxes) else np.ones(rows)
    weights = np.asarray(weights, float)
    if weights.shape != (rows,):
        raise ValueError(f"There are {rows} rows, but weights has shape {weights.shape}.")
    check_weights(weights)
    return weights


def fit_pmf(
    codes: Any,
    rank: int | Sequence[int] | Literal["bic"] | None = "bic",
    *,
    weights: ArrayLike | Sequence | None = None,
    levels: Sequence | Mapping | None = None,
    smoothing: float = 0.0,
    starts: int | None = None,
    start: LowRankPMF | tuple | None = None,
    solver: Literal["squarem", "em"] = "squarem",
    max_steps: int = 20_000,
    key: PRNGKeyArray | int | None = None,
    progress: bool | None = None,
) -> LowRankPMF:
    """Fits the joint law of categorical variables as a mixture of independent classes.

    Args:
        codes: Shape (rows, variables): an array, a data frame or `Ordinal` data. Labels are
            numbers, text or booleans. NaN and None are missing at random.
        rank: The number of classes. Of several, the one with the least BIC is kept. "bic" goes up
            from 1 until two ranks in a row bring no gain.
        weights: How many times each row was seen.
        levels: The labels in order: one list, a list for each variable, or a dict for some. By
            default they are those that occur, sorted.
        smoothing: A count added to every level in every class. Use 0.1 to 0.5 for prediction.
        starts: How many random starts to run. By default 64, falling to 8 for large tables.
        start: One start in their place: an earlier result, or (weights, factors).
        solver: "squarem", or "em" for plain EM.
        max_steps: The most evaluations of the EM map for each start.
        key: Seeds the starts. The same call gives the same answer.
        progress: Whether to show a bar. By default it shows on a terminal, after two seconds.
    """
    if not isinstance(solver, str) or solver not in _SOLVERS:
        raise ValueError(f'The solver must be "squarem" or "em", not {solver!r}.')
    if not 0 <= smoothing < math.inf:
        raise ValueError(f"The smoothing must be finite and not negative, not {smoothing}.")
    table = labels.read_labels(codes)
    if not table.columns or not len(table.columns[0]):
        raise ValueError("The codes have no rows or no columns.")
    if isinstance(start, LowRankPMF):
        levels = start.levels if levels is None else levels
        start = start.weights, start.factors
    found = labels.find_levels(table, levels)
    indices = labels.encode(table, found)
    indices, totals = cells.merged(indices, _row_weights(codes, weights, len(indices)))
    if not len(indices):
        raise ValueError("No row has both a positive weight and an observed entry.")
    with host_numerics(1), contextlib.closing(Progress(progress, [])) as bar:
        task = _Task(
            indices,
            totals,
            found,
            table.names,
            smoothing=float(smoothing),
            starts=None if starts is None else check_count("number of starts", starts, 100_000),
            start=start,
            solver=_SOLVERS[solver],
            max_steps=check_count("max_steps", max_steps, 2**31 - 1),
            key=key,
            progress=bar,
        )
        result = _best_by_bic(task, rank)
    return result.warned()
