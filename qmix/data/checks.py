"""Checks on input that name the row and column at fault. Rows count from 0."""

from collections.abc import Sequence

import numpy as np


def column_label(names: Sequence[str] | None, column: int) -> str:
    return f"column {column}" if names is None else f"column {names[column]!r}"


def refuse_entries(
    bad: np.ndarray, problem: str, names: Sequence[str] | None = None, first_row: int = 0
) -> None:
    """Raises if any entry of a (rows, dim) array is marked, and names the first."""
    if bad.any():
        *lead, row, column = np.unravel_index(bad.argmax(), bad.shape)
        where = f"problem {lead[0]}, " if lead else ""
        others = int(bad.sum()) - 1
        more = f" (and in {others} more)" if others else ""
        raise ValueError(
            f"In {where}row {first_row + row}, {column_label(names, int(column))}{more}: {problem}."
        )


def check_bounds(lower: np.ndarray, upper: np.ndarray, names: Sequence[str] | None) -> None:
    refuse_entries(
        np.isnan(lower) != np.isnan(upper),
        "only one bound is NaN. Use NaN in both for a missing entry, or inf for an open end",
        names,
    )
    refuse_entries(lower > upper, "the lower bound is above the upper bound", names)
    refuse_entries((lower == np.inf) | (upper == -np.inf), "the value is infinite", names)


def check_weights(weights: np.ndarray) -> None:
    bad = ~np.isfinite(weights) | (weights < 0)
    if bad.any():
        row = np.unravel_index(bad.argmax(), bad.shape)[-1]
        raise ValueError(
            f"The weight of row {row} is {weights[bad][0]}: it must be finite and not negative."
        )


def check_names(names: Sequence[str] | None, count: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    labels = tuple(map(str, names))
    if len(labels) != count or len(set(labels)) != count:
        raise ValueError(f"Expected {count} different column names, but got {list(labels)}.")
    return labels
