"""Passes over the rows: their plans and points, and the sums that a pass gives."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from qmix.data.boxes import Boxes
from qmix.estimation.chart import Chart, Point
from qmix.estimation.layout import lay_out
from qmix.estimation.sweep import (
    BLOCK,
    CHUNKS,
    LANES,
    Options,
    Sums,
    Whitening,
    plan_batch,
    score_batch,
)

_SHAPE_SLOTS = 3
"""Every mixture is scored as if it had this many shapes and a skew, to share one program."""
_DENSE_SIZE = 1500
_MAX_BLOCKS = 2**15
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


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _blocks(shares: np.ndarray, level: float) -> np.ndarray:
    """The blocks of points in each of a row's two integrals, for each chunk."""
    return np.minimum(2 ** np.round(np.log2(np.maximum(level * shares, 1))), _MAX_BLOCKS)


class Sample:
    """Merged rows on the device, with the plan and the points that they are integrated with."""

    def __init__(self, data: Boxes, chart: Chart, start: Point, seed: int, on_pass: Callable):
        self.chart, self.on_pass = chart, on_pass
        self.rows, self.weight = data.rows, float(data.weights.sum())
        self.weight_norm = float(np.linalg.norm(data.weights))
        self.needs_plan = data.kind == "cells"
        self.is_simulated = self.needs_plan and data.dim > 1
        self.batches = lay_out(data)
        self._shares = np.concatenate([batch.shares for batch in self.batches])
        self.plans: list[Any] = [None] * len(self.batches)
        self.seeds = np.random.default_rng(seed).integers(
            2**32, size=(len(self.batches), 2), dtype=np.uint32
        )
        self.level = 1.0

        narrowest = np.diagonal(start.standard.law.chol).min()
        single = self.is_simulated and narrowest > 0.01 and self.weight < 1e9
        uneven = data.is_exact.any() or data.is_missing.mean() > 0.1
        reorder = self.is_simulated and bool(uneven or narrowest < 0.35 or data.rows <= 1024)
        self.options = Options(
            np.float32 if single else np.float64, reorder, chart.size <= _DENSE_SIZE
        )

    def work(self, level: float | None = None) -> float:
        """Rows times points times columns in one pass. Each takes about 20 ns on a CPU core."""
        is_mixed = bool(self.chart.setup.shape_chart.shapes)
        blocks = _blocks(self._shares, level or self.level)
        points = np.where((self._shares > 0) | is_mixed, 2 * BLOCK * blocks, 2)
        columns = self.chart.dim + 3 * is_mixed  # z costs as much as three columns
        return float(points.sum()) * LANES * columns

    @property
    def rounding(self) -> float:
        """About how far rounding moves the log-likelihood."""
        return 30 * float(np.finfo(self.options.dtype).eps) * self.chart.dim * self.weight_norm

    def _map(self, function: Callable[[int], Any]) -> Iterator[Any]:
        """One thread a core: XLA does not spread these small kernels over cores itself."""

        def run(index: int) -> Any:
            with jax.enable_x64(True):
                return jax.block_until_ready(function(index))

        yield run(0)  # compiles, once
        rest = range(1, len(self.batches))
        if min(_core_count(), len(rest)) < 2:
            yield from map(run, rest)
            return
        pool = ThreadPoolExecutor(_core_count())
        try:
            yield from pool.map(run, rest)
        finally:
            pool.shutdown(cancel_futures=True)

    def _standard(self, point: Point) -> Any:
        standard = point.standard
        if standard.law.skew is None and standard.law.mixing.quadrature_nodes > 1:
            standard = standard._replace(law=standard.law._replace(skew=np.zeros(self.chart.dim)))
        return standard

    def plan(self, point: Point) -> None:
        standard = self._standard(point)

        def plan(index: int) -> Any:
            rows, _, shares = self.batches[index]
            needed = rows.kind == "cells"
            return plan_batch(standard, rows, len(shares), self.options) if needed else None

        self.plans = list(self._map(plan))

    def read(self, point: Point, with_information: bool = False) -> Reading:
        chart, standard = self.chart, self._standard(point)
        shapes = len(point.shape)
        slots = max(shapes, _SHAPE_SLOTS) if len(point.shape_jacobian) else 0
        jacobian = np.zeros((len(point.shape_jacobian), slots))
        jacobian[:, :shapes] = point.shape_jacobian
        whitening = Whitening(chart.design_root, jacobian, chart.threshold_root)  # pyright: ignore

        def score(index: int) -> Sums:
            rows, ranks, shares = self.batches[index]
            blocks = np.zeros(CHUNKS, np.int32)
            blocks[: len(shares)] = _blocks(shares, self.level)
            batch = (rows, ranks, self.plans[index], blocks, self.seeds[index])
            return score_batch(standard, whitening, *batch, with_information, self.options)

        totals: list[Any] = [0.0] * len(Sums._fields)
        for done, sums in enumerate(self._map(score), 1):
            for k in range(len(totals) - (not with_information)):
                totals[k] += np.asarray(sums[k], np.float64)
            self.on_pass(done / len(self.batches))
        log_likelihood, estimate, noise, bias, information = totals

        unused_skew = chart.dim * (standard.law.skew is not point.standard.law.skew)
        live = np.arange(chart.size)
        live[chart.linear.stop :] += unused_skew
        live[chart.at["shape"].stop :] += slots - shapes
        if with_information:
            information = (
                information[np.ix_(live, live)] if self.options.dense else information[live]
            )
            information = (information + information.T) / 2
        bias = _BIAS_LEFT * bias
        return Reading(
            point,
            float(log_likelihood.sum()),
            float(np.sqrt((noise[0] ** 2).sum() + bias[0].sum() ** 2)),
            estimate[1 + live].sum(1),
            noise[1 + live].T,
            bias[1 + live].T,
            information if with_information else None,
        )
