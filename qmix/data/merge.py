"""Merging equal rows, so that each distinct box is integrated once."""

from collections.abc import Sequence

import jax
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


def _distinct_weights(data: Boxes, *labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    tables = [data.lower, data.upper] + ([] if data.covariates is None else [data.covariates])
    first, kinds = distinct_rows(*labels, *tables)
    return first, np.bincount(kinds, data.weights * ~data.is_missing.all(1))


def merge_rows(data: Boxes) -> Boxes:
    """Distinct rows with summed weights, heaviest first and otherwise in a fixed random order.

    Rows that have no weight or no observed entry carry no information, and are left out.
    """
    first, weights = _distinct_weights(data)
    order = np.random.default_rng(0).permutation(np.flatnonzero(weights > 0))
    order = order[np.argsort(-weights[order], kind="stable")]
    return data.take(first[order]).replace(weights=weights[order])


def merge_problems(data: Boxes) -> Boxes:
    """`merge_rows` for each problem along a first axis, padded with rows of no weight."""
    count, rows = data.weights.shape
    flat = jax.tree.map(lambda leaf: leaf.reshape(count * rows, *leaf.shape[2:]), data)
    problem = np.repeat(np.arange(count, dtype=float), rows)[:, None]
    first, weights = _distinct_weights(flat, problem)
    owner = first // rows
    order = np.lexsort((-weights, owner))
    starts, kept = np.searchsorted(owner, np.arange(count)), np.bincount(owner, weights > 0, count)
    place = np.arange(max(int(kept.max()), 1))
    is_used = place < kept[:, None]
    chosen = order[starts[:, None] + place * is_used]
    return flat.take(first[chosen]).replace(weights=weights[chosen] * is_used)


def join_rows(parts: Sequence[Boxes]) -> Boxes:
    """Tables with the same columns, end to end."""
    return jax.tree.map(
        lambda *leaves: np.concatenate(leaves), *(p.replace(kind="cells") for p in parts)
    )


def thin(data: Boxes, rows: int) -> Boxes:
    """A systematic sample of about `rows` observations from merged rows, with counts as weights."""
    if data.rows <= rows:
        return data
    position = np.cumsum(data.weights) * (rows / data.weights.sum())
    counts = np.diff(np.floor(position + 0.5), prepend=0)
    chosen = np.flatnonzero(counts)
    chosen = chosen[np.argsort(-counts[chosen], kind="stable")]
    return data.take(chosen).replace(weights=counts[chosen])
