"""Data whose thresholds are unknown."""

from collections.abc import Sequence
from typing import Any, final

import numpy as np
from jax.typing import ArrayLike

from qmix.data.boxes import Boxes
from qmix.data.checks import check_names, column_label, refuse_entries

MAX_LEVELS = 256


def is_missing_label(value: Any) -> bool:
    return value is None or repr(value) == "<NA>" or (isinstance(value, float) and np.isnan(value))


def encode_levels(
    values: np.ndarray, order: Sequence | None, label: str
) -> tuple[np.ndarray, tuple]:
    """Each value's index among the levels that occur (NaN if missing), and those levels."""
    if order is not None:
        position = {level: index for index, level in enumerate(order)}
        if len(position) != len(order):
            raise ValueError(f"The levels of {label} repeat: {list(order)}.")
        ranks = np.full(len(values), np.nan)
        for row, value in enumerate(values.tolist()):
            if value in position:
                ranks[row] = position[value]
            elif not is_missing_label(value):
                raise ValueError(f"In row {row}, {label}: {value!r} is not in {list(order)}.")
    else:
        if values.dtype == object:
            values = np.array(
                [np.nan if is_missing_label(value) else value for value in values], object
            )
        try:
            ranks = values.astype(float)
        except (TypeError, ValueError):
            raise ValueError(
                f"The levels of {label} are text, which has no order. Give one, as in "
                "levels=['low', 'mid', 'high'], or give from_frame an ordered categorical."
            ) from None
    seen = ~np.isnan(ranks)
    used, index = np.unique(ranks[seen], return_inverse=True)
    if len(used) > MAX_LEVELS:
        raise ValueError(
            f"There are {len(used)} levels in {label}, and the limit is {MAX_LEVELS}. "
            "Treat it as exact or rounded."
        )
    codes = np.full(len(ranks), np.nan)
    codes[seen] = index
    if order is not None:
        return codes, tuple(order[int(rank)] for rank in used)
    return codes, tuple(int(rank) if rank.is_integer() else rank for rank in used.tolist())


@final
class Ordinal(Boxes):
    """Ordered categories, cut from latent values at thresholds that get estimated.

    Build it outside `jit`: the number of levels in each column fixes array shapes.

    Args:
        codes: Shape (rows, dim): any ordered numbers, with NaN for missing.
        weights: How many times each row was seen.
        levels: For text, the labels from lowest to highest: one list, or one list a column.
            A level that never occurs gets no threshold.
        names: The columns' names.
    """

    def __init__(
        self,
        codes: ArrayLike | Sequence,
        weights: ArrayLike | Sequence | None = None,
        *,
        levels: Sequence | None = None,
        names: Sequence[str] | None = None,
    ):
        table = np.ma.filled(codes.astype(float), np.nan) if np.ma.isMA(codes) else codes  # pyright: ignore
        table = np.asarray(table, dtype=None if levels is None else object)
        if table.dtype.kind == "c":
            raise ValueError("Complex codes have no order. Give their parts as separate columns.")
        table = table[:, None] if table.ndim == 1 else table
        if table.ndim != 2:
            raise ValueError(f"The codes must have shape (rows, dim), not {table.shape}.")
        dim = table.shape[1]
        labels = check_names(names, dim)
        if table.dtype.kind == "f":
            refuse_entries(np.isinf(table), "the code is infinite", labels)
        nested = levels is not None and any(np.ndim(entry) for entry in levels)
        orders = list(levels or ()) if nested else [levels] * dim
        if len(orders) != dim:
            raise ValueError(f"There are {dim} columns, but {len(orders)} lists of levels.")
        index, found = np.empty(table.shape), []
        for j, order in enumerate(orders):
            index[:, j], used = encode_levels(table[:, j], order, column_label(labels, j))
            found.append(used)
        super().__init__(index, index + 1, weights, names=labels)
        self.levels = tuple(found)
