"""Rows in the form that the EM map reads.

Neighbouring variables are joined into groups, and a cell is one combination of a group's levels,
"missing" among them. A row is then one cell a group, so a pass makes a lookup for each group
and not for each variable.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from qmix.data.merge import distinct_rows
from qmix.models.pmf.labels import Codes
from qmix.special.arrays import Numbers

_MOST_CELLS = 4096


class Cells(NamedTuple):
    """Levels are numbered through all variables. Every axis is padded to one of a few sizes."""

    of_rows: Int[Numbers, "groups rows"]
    groups: Int[Numbers, ""]
    """How many groups are real."""
    weights: Float[Numbers, " rows"]
    cell: Int[Numbers, " pairs"]
    level: Int[Numbers, " pairs"]
    """Each cell is paired with every level that it holds. Padding belongs to an unused cell."""
    variable: Int[Numbers, " levels"]
    """The variable of each level, and -1 for padding."""


def _padded(values: np.ndarray, fill: int = 0) -> np.ndarray:
    """Lengthens the last axis, so that problems of like size share a compiled program."""
    size = values.shape[-1]
    unit = max(64, 1 << (size.bit_length() - (0 if size < 512 else 4)))
    widths = [(0, 0)] * (values.ndim - 1) + [(0, unit - size % unit)]
    return np.pad(values, widths, constant_values=fill)


def _grouped(sizes: list[int], most_cells: int) -> list[list[int]]:
    groups, cells = [], math.inf
    for variable, size in enumerate(sizes):
        if cells * (size + 1) > most_cells:
            groups.append([])
            cells = 1
        groups[-1].append(variable)
        cells *= size + 1
    return groups


def _joined(codes: Codes, sizes: list[int], groups: list[list[int]]) -> tuple[np.ndarray, ...]:
    first_level, first_cell = np.cumsum([0, *sizes]), 0
    of_rows, pairs = [], []
    for group in groups:
        shape = [sizes[variable] + 1 for variable in group]
        of_rows.append(first_cell + np.ravel_multi_index(tuple(codes.T[group] + 1), shape))
        held = np.indices(shape).reshape(len(group), -1).T - 1
        cell, member = np.nonzero(held >= 0)
        pairs.append([first_cell + cell, first_level[group][member] + held[cell, member]])
        first_cell += len(held)
    return np.array(of_rows, np.int32), *np.concatenate(pairs, axis=1, dtype=np.int32)


def merged(codes: Codes, weights: np.ndarray) -> tuple[Codes, np.ndarray]:
    """The distinct rows that have weight and an observed entry, and their summed weights."""
    first, kinds = distinct_rows(codes.astype(float))
    totals = np.bincount(kinds, weights * (codes >= 0).any(1))
    return codes[first[totals > 0]], totals[totals > 0]


def pack(codes: Codes, weights: np.ndarray, sizes: list[int]) -> Cells:
    groups = _grouped(sizes, min(len(codes) // 10, _MOST_CELLS))
    of_rows, cell, level = _joined(codes, sizes, groups)
    spare_groups = -len(groups) % 16
    # Each group has one cell without a pair, and the map makes a table as long as the pairs.
    cell, level = (np.pad(pair, (0, len(groups)), constant_values=-1) for pair in (cell, level))
    cell, level = _padded(cell, -1), _padded(level, -1)
    return Cells(
        np.pad(_padded(of_rows), [(0, spare_groups), (0, 0)]),
        np.int32(len(groups)),
        _padded(weights),
        np.where(cell < 0, len(cell) - 1, cell),
        np.maximum(level, 0),
        _padded(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), -1),
    )
