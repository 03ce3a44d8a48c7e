"""Laying rows out in the rounds, batches, chunks and lanes of the compiled programs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from qmix.data.boxes import Boxes, Kind, kind_of
from qmix.data.stream import Codes
from qmix.estimation.devices import Placement
from qmix.estimation.sweep import CHUNKS, LANES
from qmix.integrate.standard import Standard

_FEWEST_EXACT_ROWS = 4 * LANES
"""Among rows with cells, fewer exact rows than this cost less than compiling their own program."""
_MAX_BLOCKS = 2**15


def rounded(tree: Any, dtype: Any) -> Any:
    """Floating arrays in the device's precision, still on the host."""

    def convert(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        return array.astype(dtype, copy=False) if array.dtype.kind == "f" else array

    with np.errstate(over="ignore"):
        return jax.tree.map(convert, tree)


class Origin(NamedTuple):
    """A first guess at location and scale, taken off on the host so that float32 is enough.

    Any leading axes count problems.

    Attributes:
        linear: loc, and the coefficients below it.
        design_root: Whitens [1, covariates].
    """

    linear: np.ndarray
    scale: np.ndarray
    design_root: np.ndarray

    @staticmethod
    def at(standard: Standard, ordinal: np.ndarray, design_root: np.ndarray) -> "Origin":
        return Origin(
            np.where(ordinal, 0, _linear(standard)),
            np.where(ordinal, 1, standard.scale),
            design_root,
        )

    def rows(self, data: Boxes) -> Boxes:
        """Without names and labels, which would make each data set compile its own program."""
        center, scale, design = self.linear[..., :1, :], self.scale[..., None, :], None
        if data.covariates is not None:
            center = center + data.covariates @ self.linear[..., 1:, :]
            design = self.design_root[1:, 0] + data.covariates @ self.design_root[1:, 1:].T
        with np.errstate(over="ignore"):
            return data.replace(
                lower=(data.lower - center) / scale,
                upper=(data.upper - center) / scale,
                width=data.width / scale,
                covariates=design,
                names=None,
                covariate_names=None,
                is_complex=False,
                levels=tuple(None if s is None else tuple(range(len(s))) for s in data.levels),
            )

    def log_jacobian(self, data: Boxes) -> Any:
        """What the change of units takes from the log-likelihood."""
        exact = (data.weights[..., None, :] @ data.is_exact)[..., 0, :]
        return -(exact * np.log(self.scale)).sum(-1)

    def model(self, standard: Standard) -> Standard:
        linear = (_linear(standard) - self.linear) / self.scale[..., None, :]
        if standard.coef is not None:
            linear = np.linalg.solve(self.design_root.T, linear)
        return standard._replace(
            loc=linear[..., 0, :],
            coef=None if standard.coef is None else linear[..., 1:, :],
            scale=standard.scale / self.scale,
        )


def _linear(standard: Standard) -> np.ndarray:
    loc = standard.loc[..., None, :]
    return loc if standard.coef is None else np.concatenate([loc, standard.coef], -2)


class Round(NamedTuple):
    """The batches of one call, in shape (batches, chunks, LANES, ...). Padding has no weight.

    Attributes:
        ranks: Each lane's place among the lanes of its row.
        shares: Each chunk's relative need for points: 0 if it takes none, -1 if it is not in use.
    """

    rows: Boxes | Codes
    ranks: Any
    shares: np.ndarray

    @property
    def kind(self) -> Kind:
        return (self.rows.table if isinstance(self.rows, Codes) else self.rows).kind

    def placed(self, placement: Placement) -> "Round":
        rows, ranks = placement.put((self.rows, self.ranks))
        return Round(rows, ranks, self.shares)

    def blocks(self, level: Any) -> np.ndarray:
        return (block_counts(self.shares, level) * (self.shares >= 0)).astype(np.int32)


def block_counts(shares: np.ndarray, level: Any) -> np.ndarray:
    """The blocks of points in each of a row's two integrals, for each chunk."""
    return np.minimum(2 ** np.round(np.log2(np.maximum(level * shares, 1))), _MAX_BLOCKS)


def _lane_counts(need: np.ndarray, unit: float) -> np.ndarray:
    """Powers of two, which in falling order fill a chunk exactly."""
    return np.minimum(2 ** np.maximum(np.round(np.log2(need / unit)), 0), LANES).astype(int)


def share_out(weights: np.ndarray, is_simulated: bool) -> tuple[np.ndarray, np.ndarray]:
    """The row in each lane, and each chunk's share of points, for weights in falling order.

    A row's error counts by its weight, so heavy rows get more points: through more lanes where
    the weights in a chunk differ, and through more blocks in each lane.
    """
    if not is_simulated:
        return np.arange(len(weights)), np.zeros(-(-len(weights) // LANES))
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


def fill(lanes: np.ndarray, shares: np.ndarray, chunks: int) -> tuple[np.ndarray, ...]:
    """Pads to whole chunks: each lane's row, its rank and whether it has weight, and the shares."""
    index, rank = np.full(chunks * LANES, lanes[-1]), np.zeros(chunks * LANES, np.int32)
    index[: len(lanes)] = lanes
    if shares[0] > 0:
        rank[: len(lanes)] = np.arange(len(lanes)) - np.searchsorted(lanes, lanes)
    leads = rank == 0
    leads[len(lanes) :] = False
    return index, rank, leads, np.concatenate([shares, np.full(chunks - len(shares), -1.0)])


def as_round(rows: Any, rank: np.ndarray, shares: np.ndarray, batches: int, dtype: Any) -> Round:
    """From rows that lie end to end. Chunks that are not in use may be left off."""
    shape = (batches, shares.size // batches, LANES)

    def split(leaf: np.ndarray) -> np.ndarray:
        tail = leaf.shape[rank.ndim :]
        whole = np.zeros(rank.shape + tail, dtype if leaf.dtype.kind == "f" else leaf.dtype)
        whole[: len(leaf)] = leaf
        return whole.reshape(shape + tail)

    with np.errstate(over="ignore"):
        return Round(jax.tree.map(split, rows), rank.reshape(shape), shares.reshape(shape[:2]))


def _rounds(
    data: Boxes, members: np.ndarray, kind: Kind, origin: Origin, batches: int, dtype: Any
) -> Iterator[Round]:
    lanes, shares = share_out(data.weights[members], kind == "cells" and data.dim > 1)
    chunks = batches * CHUNKS
    for start in range(0, len(shares), chunks):
        used = lanes[start * LANES : (start + chunks) * LANES]
        index, rank, leads, padded = fill(used, shares[start : start + chunks], chunks)
        visited = slice(int((padded >= 0).sum()) * LANES)
        rows = origin.rows(data.take(members[index[visited]]))
        rows = rows.replace(weights=rows.weights * leads[visited], kind=kind)
        yield as_round(rows, rank, padded, batches, dtype)


def lay_out(data: Boxes, origin: Origin, batches: int, dtype: Any) -> Iterator[Round]:
    """Merged rows. Those with no cell go into rounds of their own, which take no box integral."""
    missing = data.is_missing
    is_plain = np.logical_or(data.is_exact, missing).all(1)
    is_plain &= is_plain.sum() >= min(_FEWEST_EXACT_ROWS, data.rows)
    if not is_plain.all():
        yield from _rounds(data, np.flatnonzero(~is_plain), "cells", origin, batches, dtype)
    if is_plain.any():
        kind = kind_of(data.is_exact[is_plain], missing[is_plain])
        yield from _rounds(data, np.flatnonzero(is_plain), kind, origin, batches, dtype)


def lay_out_slab(slab: np.ndarray, table: Boxes, batches: int, dtype: Any) -> Iterator[Round]:
    """A stream's codes, unmerged. `table` is already relative to the origin."""
    chunks = batches * CHUNKS
    stacked = jax.tree.map(lambda leaf: np.repeat(leaf[None], batches, 0), rounded(table, dtype))
    for start in range(0, len(slab), chunks * LANES):
        codes = slab[start : start + chunks * LANES]
        lanes, shares = np.arange(len(codes)), np.zeros(-(-len(codes) // LANES))
        index, rank, leads, shares = fill(lanes, shares, chunks)
        shares[shares == 0] = table.dim > 1
        codes = codes[index]
        weights = (leads & (codes != table.rows - 1).any(1)).astype(dtype)
        split = as_round((codes, weights), rank, shares, batches, dtype)
        yield split._replace(rows=Codes(*split.rows, stacked))  # pyright: ignore
