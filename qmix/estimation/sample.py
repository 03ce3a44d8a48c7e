"""Passes over the rows: their plans and points, and the sums that a pass gives."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from qmix.data.boxes import Boxes, Kind
from qmix.data.pilot import Scan
from qmix.estimation.chart import Point
from qmix.estimation.devices import Placement, program
from qmix.estimation.hosts import exchange
from qmix.estimation.layout import Origin, Round, block_counts, lay_out, lay_out_slab, rounded
from qmix.estimation.setup import leave_out
from qmix.estimation.sweep import (
    BLOCK,
    CHUNKS,
    LANES,
    Batch,
    Options,
    Request,
    Sums,
    plan_batch,
    score_batch,
)
from qmix.families.student import StudentT

_SHAPE_SLOTS = 3
"""Every mixture is scored as if it had this many shapes and a skew, to share one program."""
_DENSE_SIZE = 1500
_SEED_STRIDES = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)
_BIAS_LEFT = 0.3
"""The share of the removed bias that is counted as remaining. See benchmarks/accuracy.py."""


@dataclasses.dataclass
class Reading:
    """What one pass found at a point. Scores are whitened there."""

    point: Point
    log_likelihood: float
    log_likelihood_error: float
    score: Float[np.ndarray, " size"]
    noise: Float[np.ndarray, "lanes size"]
    bias: Float[np.ndarray, "lanes size"]
    """Independent parts of the score's noise, and of the bias that may remain in it."""
    information: np.ndarray | None
    """The outer product of the rows' scores, or its diagonal if there are many parameters."""

    @property
    def is_finite(self) -> bool:
        parts = (self.log_likelihood, self.score, self.noise, self.information)
        return all(part is None or np.isfinite(part).all() for part in parts)


def request_at(point: Point, origin: Origin, with_information: bool, dtype: Any) -> Request:
    standard, slopes = origin.model(point.standard), point.shape_jacobian
    law, (*lead, leaves, shapes) = standard.law, slopes.shape
    if law.skew is None and law.mixing.quadrature_nodes > 1:
        standard = standard._replace(law=law._replace(skew=np.zeros_like(standard.scale)))
    jacobian = np.zeros((*lead, leaves, max(shapes, _SHAPE_SLOTS) if leaves else 0))
    jacobian[..., :shapes] = slopes
    request = Request(standard, jacobian, point.chart.threshold_root, np.bool_(with_information))
    return rounded(request, dtype)


def reading_at(point: Point, sums: Any, log_jacobian: Any) -> Reading:
    """From the sums of a pass, less the entries that `request_at` padded."""
    chart, law = point.chart, point.standard.law
    unused_skew = chart.dim * (law.skew is None and law.mixing.quadrature_nodes > 1)
    live = np.arange(chart.size)
    live[chart.linear.stop :] += unused_skew
    live[chart.at["shape"].stop :] += sums.estimate.shape[-2] - 1 - unused_skew - chart.size
    information: Any = sums.information
    if information is not None:
        information = information[..., live]
        if information.ndim == sums.estimate.ndim:
            information = (information[..., live, :] + information[..., live, :].mT) / 2
    bias = _BIAS_LEFT * sums.bias
    return Reading(
        point,
        sums.log_likelihood.sum(-1) + log_jacobian,
        np.sqrt((sums.noise[..., 0, :] ** 2).sum(-1) + bias[..., 0, :].sum(-1) ** 2),
        sums.estimate[..., 1 + live, :].sum(-1),
        sums.noise[..., 1 + live, :].mT,
        bias[..., 1 + live, :].mT,
        information,
    )


def needs_plan(kind: Kind, point: Point) -> bool:
    """One column needs only a proposal for z, if that is continuous."""
    return kind == "cells" and (point.chart.dim > 1 or point.standard.law.mixing.is_continuous)


def choose_method(data: Boxes, start: Point, placement: Placement) -> tuple[Any, Options]:
    """The precision of the kernels, and their options, for merged rows."""
    is_simulated = data.kind == "cells" and data.dim > 1
    narrowest = np.diagonal(start.standard.law.chol, axis1=-2, axis2=-1).min()
    single = is_simulated and narrowest > 0.01 and data.weights.sum(-1).max() < 1e9
    reorder = is_simulated and bool(
        narrowest < 0.35 or data.rows <= 1024 or data.is_exact.any() or data.is_missing.mean() > 0.1
    )
    dtype = np.float32 if single or not placement.has_float64 else np.float64
    is_student = isinstance(start.chart.setup.template.family, StudentT) and dtype == np.float64
    return dtype, Options(reorder, start.chart.size <= _DENSE_SIZE, is_student)


class Sample:
    """Rows, with the plan and the points that they are integrated with.

    Merged rows stay on the device. A stream is read and planned again in each pass. With several
    hosts each has its own rows, and all counts and sums are over all of them.
    """

    def __init__(
        self,
        data: Boxes | Scan,
        start: Point,
        seed: int,
        on_pass: Callable[[float], None],
        placement: Placement,
        method: tuple[Any, Options] | None = None,
    ):
        self.chart = chart = start.chart
        self.on_pass, self.placement, self.level = on_pass, placement, 1.0
        is_whole = isinstance(data, Boxes) and placement.hosts == 1
        described = data if is_whole and isinstance(data, Boxes) else chart.setup.data
        self.is_simulated = described.kind == "cells" and chart.dim > 1
        self.needs_plan = needs_plan(described.kind, start)
        self.dtype, self.options = method or choose_method(described, start, placement)
        self.origin = Origin.at(start.standard, described.is_ordinal, chart.design_root)
        host = jax.process_index() if placement.hosts > 1 else 0
        self._seed = np.random.SeedSequence([seed, host]).generate_state(2)

        entries = chart.size * (chart.size * self.options.dense + 16 * LANES)
        width = placement.width(-(-data.rows // (CHUNKS * LANES)), entries)
        self._batches = width * len(placement.devices)
        self._stream, self._rounds, self._plans = None, [], []
        if isinstance(data, Scan):
            self._stream = data.stream
            shares = np.full(-(-data.stream.rows // LANES), float(self.is_simulated))
            sums = [data.rows, data.rows, data.rows, 0.0]
        else:
            rounds = lay_out(data, self.origin, self._batches, self.dtype)
            self._rounds = [each.placed(placement) for each in rounds]
            shares = np.concatenate([[], *(each.shares[each.shares >= 0] for each in self._rounds)])
            weights = data.weights
            sums = [data.rows, weights.sum(), weights @ weights, self.origin.log_jacobian(data)]
        self._chunks = len(shares)
        parts = exchange(placement.hosts, shares=shares, sums=np.array(sums))
        self._shares = np.unique(np.concatenate([p["shares"] for p in parts]), return_counts=True)
        rows, self.weight, squares, self._log_jacobian = sum(
            part["sums"] for part in parts
        ).tolist()  # pyright: ignore
        self.rows, self.weight_norm = int(rows), squares**0.5

    def stand_in(self, data: Boxes, point: Point) -> "Sample":
        """Other rows, on this host alone, integrated alike and planned at a point."""
        alone = dataclasses.replace(self.placement, hosts=1)
        sample = Sample(data, point, 0, self.on_pass, alone, (self.dtype, self.options))
        sample.plan(point)
        return sample

    def work(self, level: float | None = None) -> float:
        """Rows times points times columns in one pass. Each takes about 20 ns on a CPU core."""
        is_mixed, (shares, chunks) = bool(self.chart.setup.shape_chart.shapes), self._shares
        blocks = block_counts(shares, level or self.level)
        points = np.where((shares > 0) | is_mixed, 2 * BLOCK * blocks, 2)
        columns = self.chart.dim + 3 * is_mixed  # z costs as much as three columns
        return float(points @ chunks) * LANES * columns

    @property
    def rounding(self) -> float:
        """About how far rounding moves the log-likelihood."""
        return 30 * float(np.finfo(self.dtype).eps) * self.chart.dim * self.weight_norm

    def _streamed(self) -> Iterator[Round]:
        assert self._stream is not None
        table = self.origin.rows(leave_out(self._stream.table, self.chart.setup.left_out))
        for slab in self._stream.slabs():
            yield from lay_out_slab(slab, table, self._batches, self.dtype)

    def _planned(self, each: Round) -> Any:
        if each.kind != "cells" or not self.needs_plan:
            return None
        standard, options = self._planned_at
        run = program(
            plan_batch, Options(options.reorder, dense=False), self.placement, summed=False
        )
        return run(standard, Batch(each.rows, each.blocks(1)))

    def plan(self, point: Point) -> None:
        if self.needs_plan:
            standard = request_at(point, self.origin, False, self.dtype).standard
            self._planned_at = standard, self.options
        self._plans = list(self.placement.map(self._planned, self._rounds))

    def scores(self, points: Iterable[Point]) -> Iterator[tuple[Point, np.ndarray]]:
        """The score at each point. Where a pass cannot fill the cores, passes run side by side."""
        run = self.placement.map if len(self._rounds) == 1 and self.work() > 1e5 else map
        return run(lambda point: (point, self.read(point).score), points)

    def read(self, point: Point, with_information: bool = False) -> Reading:
        request = request_at(point, self.origin, with_information, self.dtype)

        def score(task: tuple[int, Round]) -> tuple[Sums, int]:
            index, each = task
            numbers = np.arange(index * self._batches, (index + 1) * self._batches, dtype=np.uint32)
            seeds = self._seed + numbers[:, None] * _SEED_STRIDES
            each = each.placed(self.placement) if self._stream else each
            plan = self._planned(each) if self._stream else self._plans[index]
            batch = Batch(each.rows, each.blocks(self.level), each.ranks, plan, seeds)
            run = program(
                score_batch, self.options.for_scores(each.kind), self.placement, summed=True
            )
            return run(request, batch), int(np.count_nonzero(batch.blocks))

        tasks = enumerate(self._streamed()) if self._stream else list(enumerate(self._rounds))
        names, totals, done = Sums._fields[: 4 + with_information], {}, 0
        for sums, chunks in self.placement.map(score, tasks):
            for name, part in zip(names, sums):
                totals[name] = totals.get(name, 0.0) + np.asarray(part, np.float64)
            self.on_pass(min((done := done + chunks) / self._chunks, 0.999))
        self.on_pass(1.0)
        parts = exchange(self.placement.hosts, **totals)
        added = {name: sum(part[name] for part in parts if part) for name in names}
        reading = reading_at(point, Sums(**{"information": None} | added), self._log_jacobian)  # pyright: ignore
        if point.tangent:
            at = self.chart.at["scatter"]
            reading.score[at] = point.tangent.along(reading.score[at])
        return reading
