"""Laying merged rows out in the batches, chunks and lanes of the compiled programs."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from qmix.data.boxes import Boxes, Kind, kind_of
from qmix.estimation.sweep import CHUNKS, LANES

_FEWEST_EXACT_ROWS = 4 * LANES
"""Among rows with cells, fewer exact rows than this cost less than compiling their own program."""


class Batch(NamedTuple):
    """Rows in shape (CHUNKS, LANES, ...), padded with lanes that have no weight.

    Attributes:
        ranks: Each lane's place among the lanes of its row.
        shares: For each chunk in use, its relative need for points. 0 if it takes none.
    """

    rows: Boxes
    ranks: np.ndarray
    shares: np.ndarray


def _lane_counts(need: np.ndarray, unit: float) -> np.ndarray:
    """Powers of two, which in falling order fill a chunk exactly."""
    return np.minimum(2 ** np.maximum(np.round(np.log2(need / unit)), 0), LANES).astype(int)


def _share_out(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row in each lane, and each chunk's share of points, for weights in falling order.

    A row's error counts by its weight, so heavy rows get more points: through more lanes where
    the weights in a chunk differ, and through more blocks in each lane.
    """
    need = np.maximum(weights / max(weights[-1], weights.mean() / 4), 1) ** 0.7
    lanes, shares, start = [], [], 0
    while start < len(need) and (need[start] > 1.5 or len(need) < LANES):
        ahead = need[start : start + LANES]
        unit = max(ahead[0] / 32, ahead[-1])
        if len(ahead) < LANES:  # spread the last rows over the idle lanes
            unit = min(unit, ahead.sum() / LANES)
            while _lane_counts(ahead, unit).sum() > LANES:
                unit *= 1.2
        lanes.append(np.repeat(start + np.arange(len(ahead)), _lane_counts(ahead, unit))[:LANES])
        shares.append(unit)
        start = lanes[-1][-1] + 1
    lanes.append(np.arange(start, len(need)))
    shares += [1.0] * -(-(len(need) - start) // LANES)
    return np.concatenate(lanes), np.array(shares) / min(shares)


def _batches(data: Boxes, members: np.ndarray, kind: Kind) -> Iterator[Batch]:
    lanes, shares = np.arange(len(members)), np.zeros(-(-len(members) // LANES))
    if kind == "cells" and data.dim > 1:
        lanes, shares = _share_out(data.weights[members])
    size = CHUNKS * LANES
    for number, start in enumerate(range(0, len(lanes), size)):
        used = lanes[start : start + size]
        index, rank = np.full(size, used[-1]), np.zeros(size, np.int32)
        index[: len(used)] = used
        rank[: len(used)] = np.arange(len(used)) - np.searchsorted(used, used)
        leads = ((rank == 0) & (np.arange(size) < len(used))).reshape(CHUNKS, LANES)
        rows = data.take(members[index].reshape(CHUNKS, LANES))
        rows = jax.device_put(rows.replace(weights=rows.weights * leads, kind=kind))
        yield Batch(rows, rank.reshape(CHUNKS, LANES), shares[number * CHUNKS :][:CHUNKS])


def lay_out(data: Boxes) -> list[Batch]:
    """Rows with no cell go into batches of their own, which take no box integral."""
    # Names and labels are static, and would make each data set compile its own program.
    levels = tuple(None if labels is None else tuple(range(len(labels))) for labels in data.levels)
    data = data.replace(names=None, covariate_names=None, levels=levels)
    missing = data.is_missing
    exact = np.flatnonzero(np.logical_or(data.is_exact, missing).all(1))
    if len(exact) < min(_FEWEST_EXACT_ROWS, data.rows):
        exact = exact[:0]
    others = np.delete(np.arange(data.rows), exact)
    kind = kind_of(data.is_exact[exact], missing[exact])
    return [*(_batches(data, others, "cells") if len(others) else ()), *_batches(data, exact, kind)]
