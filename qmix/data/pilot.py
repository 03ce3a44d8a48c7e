"""Pilots: samples that stand in for rows on disk or on other hosts while a fit is set up.

Besides a random sample, a pilot keeps the few rows that decide what is identified: each
column's extremes and levels, and a row for each pair of columns that is ever seen together.
"""

from typing import NamedTuple

import numpy as np

from qmix.data.boxes import Boxes
from qmix.data.merge import join_rows, thin
from qmix.data.stream import Codes, Stream

PILOT_ROWS = 2**18
_PILOT_ENTRIES = 2**22
_MERGED_ENTRIES = 11_000_000
"""The most entries in the distinct rows of a stream that is fitted in memory: about 1 GiB."""


class Scan(NamedTuple):
    """A stream, its pilot, and how many of its rows hold an observation."""

    stream: Stream
    pilot: Boxes
    rows: int


def _pilot_rows(dim: int) -> int:
    return min(PILOT_ROWS, _PILOT_ENTRIES // dim)


def _extremes(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    masked = values if counted.all() else np.ma.array(values, mask=~counted)
    return np.concatenate([masked.argmin(0), masked.argmax(0)])


def _pair_witnesses(seen: np.ndarray) -> np.ndarray:
    complete = seen.all(1)
    if complete.any():
        return np.array([complete.argmax()])
    found = [rows[seen[rows].argmax(0)] for rows in map(np.flatnonzero, seen.T) if len(rows)]
    return np.concatenate([np.zeros(0, int), *found])


def _weighted_up(sample: Boxes, witnesses: Boxes, total: float) -> Boxes:
    share = total / max(sample.weights.sum(), 1e-300)
    pilot = join_rows([sample.replace(weights=sample.weights * share), witnesses])
    return pilot.replace(weights=pilot.weights * (total / pilot.weights.sum()))


def pilot_of(data: Boxes, hosts: int) -> Boxes:
    """One host's part of a pilot, from its merged rows, with their total weight."""
    sample = thin(data, _pilot_rows(data.dim) // hosts)
    if sample is data:
        return data
    tables = [data.lower, data.upper] + ([] if data.covariates is None else [data.covariates])
    rows = [_extremes(table, np.isfinite(table)) for table in tables]
    rows += [np.unique(data.lower[:, j], return_index=True)[1] for j in np.flatnonzero(data.cuts)]
    witnesses = data.take(np.unique(np.concatenate([*rows, _pair_witnesses(~data.is_missing)])))
    least = np.full(witnesses.rows, data.weights[-1])
    return _weighted_up(sample, witnesses.replace(weights=least), data.weights.sum())


class _Tally:
    """Counts the distinct rows of codes, for as long as they are few and fit in one integer."""

    def __init__(self, codes: int, dim: int):
        self.codes, self.limit = codes, _MERGED_ENTRIES // dim
        self.is_alive = codes**dim < 2**63
        self.radix = codes ** np.arange(dim if self.is_alive else 0, dtype=np.int64)
        self.keys, self.counts = np.zeros(0, np.int64), np.zeros(0, np.int64)

    def add(self, slab: np.ndarray) -> None:
        if not self.is_alive:
            return
        keys, counts = np.unique(slab @ self.radix, return_counts=True)
        place = np.searchsorted(self.keys, keys)
        is_new = np.append(self.keys, -1)[place] != keys
        self.counts[place[~is_new]] += counts[~is_new]
        self.keys = np.insert(self.keys, place[is_new], keys[is_new])
        self.counts = np.insert(self.counts, place[is_new], counts[is_new])
        self.is_alive = len(self.keys) <= self.limit

    def rows(self, table: Boxes) -> Boxes:
        index = self.keys[:, None] // self.radix % self.codes
        return Codes(index, self.counts.astype(float), table).boxes()


def scan(stream: Stream) -> Boxes | Scan:
    """One pass, which checks the codes. Gives all the distinct rows if they fit in memory."""
    table, rng = stream.table, np.random.default_rng(0)
    tally, share = _Tally(table.rows, stream.dim), _pilot_rows(stream.dim) / stream.rows
    sample, witnesses, rows = [], [], 0
    for slab in stream.slabs():
        seen = slab != table.rows - 1
        observed = seen.any(1)
        rows += int(observed.sum())
        tally.add(slab)
        sample.append(slab[observed & (rng.random(len(slab)) < share)])
        witnesses.append(slab[np.union1d(_extremes(slab, seen), _pair_witnesses(seen))])

    def boxes(parts: list[np.ndarray]) -> Boxes:
        index = np.concatenate(parts)
        return Codes(index, (index != table.rows - 1).any(1).astype(float), table).boxes()

    if tally.is_alive:
        return tally.rows(table)
    if share >= 1 or not rows:
        return boxes(sample if rows else witnesses)
    return Scan(stream, _weighted_up(boxes(sample), boxes(witnesses), rows), rows)
