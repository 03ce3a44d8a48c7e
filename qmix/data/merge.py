"""Merging equal rows, so that each distinct box is integrated once."""

import numpy as np

from qmix.data.boxes import Boxes


def _mix(keys: np.ndarray) -> np.ndarray:
    keys = (keys ^ (keys >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return keys ^ (keys >> np.uint64(29))


def distinct_rows(*tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each kind in float64 tables, in order, and each row's kind."""
    keys = np.zeros(len(tables[0]), np.uint64)
    for table in tables:
        for column in table.T:
            keys = _mix(keys + (column + 0.0).view(np.uint64))  # -0.0 becomes 0.0
    order = np.argsort(keys)
    # Equal keys only suggest equal rows, so their rows are compared.
    suspects = np.flatnonzero(keys[order[1:]] == keys[order[:-1]])
    same = np.ones(len(suspects), bool)
    for table in tables:
        for column in table.T:
            same &= column[order[suspects]] == column[order[suspects + 1]]
    is_new = np.ones(len(keys), bool)
    is_new[suspects[same] + 1] = False
    first = np.minimum.reduceat(order, np.flatnonzero(is_new))
    rank = np.argsort(first)
    kinds = np.empty(len(keys), np.intp)
    kinds[order] = np.argsort(rank)[np.cumsum(is_new) - 1]
    return first[rank], kinds


def merge_rows(data: Boxes) -> Boxes:
    """Distinct rows with summed weights, heaviest first and otherwise in a fixed random order.

    Rows that have no weight or no observed entry carry no information, and are left out.
    """
    tables = [data.lower, data.upper] + ([] if data.covariates is None else [data.covariates])
    first, kinds = distinct_rows(*tables)
    weights = np.bincount(kinds, data.weights * ~data.is_missing.all(1))
    order = np.random.default_rng(0).permutation(np.flatnonzero(weights > 0))
    order = order[np.argsort(-weights[order], kind="stable")]
    return data.take(first[order]).replace(weights=weights[order])


def thin(data: Boxes, rows: int) -> Boxes:
    """A systematic sample of about `rows` observations from merged rows, with counts as weights."""
    if data.rows <= rows:
        return data
    position = np.cumsum(data.weights) * (rows / data.weights.sum())
    counts = np.diff(np.floor(position + 0.5), prepend=0)
    chosen = np.flatnonzero(counts)
    chosen = chosen[np.argsort(-counts[chosen], kind="stable")]
    return data.take(chosen).replace(weights=counts[chosen])
