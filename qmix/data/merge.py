"""Merging equal rows, so that each distinct box is integrated once."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from qmix.data.boxes import Boxes, kind_of

_SLAB = 8192
"""Rows at a time, so that what is computed of them stays in the cache."""


@functools.cache
def _multipliers(seed: int, count: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


def _hashes(table: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    bits = (table + 0.0).view(np.uint64)  # -0.0 becomes 0.0
    return (bits ^ (bits >> np.uint64(31))) @ multipliers


def _by_slabs(function: Callable[[slice], np.ndarray], count: int) -> np.ndarray:
    return np.concatenate([function(slice(at, at + _SLAB)) for at in range(0, count or 1, _SLAB)])


def distinct_rows(*tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each kind in float64 tables, in order, and each row's kind."""
    odd = [_multipliers(k, table.shape[1]) for k, table in enumerate(tables)]
    keys = _by_slabs(
        lambda rows: np.sum([_hashes(t[rows], m) for t, m in zip(tables, odd)], 0), len(tables[0])
    )
    order = np.argsort(keys)
    # Equal keys only suggest equal rows, so their rows are compared.
    suspects = np.flatnonzero(keys[order[1:]] == keys[order[:-1]])

    def are_same(part: slice) -> np.ndarray:
        one, next_one = order[suspects[part]], order[suspects[part] + 1]
        return np.all([(t.take(one, 0) == t.take(next_one, 0)).all(1) for t in tables], 0)

    same = _by_slabs(are_same, len(suspects))
    is_new = np.ones(len(keys), bool)
    is_new[suspects[same] + 1] = False
    first = np.minimum.reduceat(order, np.flatnonzero(is_new))
    is_first, kinds = np.zeros(len(keys), bool), np.empty(len(keys), np.intp)
    is_first[first] = True
    kinds[order] = (np.cumsum(is_first) - 1)[first][np.cumsum(is_new) - 1]
    return np.flatnonzero(is_first), kinds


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


def stack_problems(problems: Sequence[Boxes]) -> Boxes:
    """Tables with the same columns along a new first axis, padded with rows of no weight."""

    def columns(table: Boxes) -> tuple:
        covariates = None if table.covariates is None else table.covariates.shape[1:]
        return table.dim, table.names, table.levels, covariates, table.covariate_names

    def padded(table: Boxes) -> Boxes:
        index = np.arange(rows)
        table = jax.tree.map(np.asarray, table).take(index * (is_own := index < table.rows))
        return table.replace(weights=table.weights * is_own, kind="cells")

    for number, table in enumerate(problems):
        if columns(table) != columns(problems[0]):
            raise ValueError(f"Problem {number} has other columns or covariates than problem 0.")
    rows = max(table.rows for table in problems)
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *map(padded, problems))
    return stack.replace(kind=kind_of(stack.is_exact, stack.is_missing))


def thin(data: Boxes, rows: int) -> Boxes:
    """A systematic sample of about `rows` observations from merged rows, with counts as weights."""
    if data.rows <= rows:
        return data
    position = np.cumsum(data.weights) * (rows / data.weights.sum())
    counts = np.diff(np.floor(position + 0.5), prepend=0)
    chosen = np.flatnonzero(counts)
    chosen = chosen[np.argsort(-counts[chosen], kind="stable")]
    return data.take(chosen).replace(weights=counts[chosen])
