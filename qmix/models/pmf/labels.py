"""Tables of labels, as indices into each variable's levels. A missing entry has index -1."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Int

from qmix.data.boxes import Boxes
from qmix.data.checks import check_names, column_label
from qmix.data.ordinal import is_missing_label

MAX_LEVELS = 10_000

Levels = tuple[tuple, ...]
Codes = Int[np.ndarray, "rows dim"]


class Labels(NamedTuple):
    """Columns that are float arrays with NaN, or object arrays with None."""

    columns: list[np.ndarray]
    names: tuple[str, ...] | None
    orders: Sequence[Sequence | None]
    """The levels of the columns whose type declares them."""


def _plain(label: Any) -> Any:
    label = label.item() if isinstance(label, np.generic) else label
    return None if is_missing_label(label) else label


def _column(values: np.ndarray) -> np.ndarray:
    kind = values.dtype.kind
    if kind == "f" or (kind in "iu" and np.abs(values.astype(float)).max(initial=0) < 2**53):
        return np.ma.filled(values.astype(float), np.nan)
    return np.fromiter(map(_plain, values.tolist()), object, len(values))


def _series(series: Any) -> np.ndarray:
    if series.dtype.is_float() or (series.dtype.is_integer() and not series.null_count()):
        return _column(series.to_numpy())
    cells = zip(series.to_list(), series.is_null().to_list())
    return _column(np.fromiter((None if null else cell for cell, null in cells), object))


def _of_frame(frame: nw.DataFrame) -> Labels:
    columns = list(frame.iter_columns())
    orders = [
        series.cat.get_categories().to_list() if nw.is_ordered_categorical(series) else None
        for series in columns
    ]
    return Labels(list(map(_series, columns)), check_names(frame.columns, len(columns)), orders)


def _of_ordinal(data: Boxes) -> Labels:
    columns = []
    for j, (index, levels) in enumerate(
        zip(np.where(data.is_missing, -1, data.lower).T, data.levels)
    ):
        if levels is None:
            raise ValueError(f"The values of {column_label(data.names, j)} are not ordinal.")
        columns.append(_column(decode(index.astype(int), levels)))
    return Labels(columns, data.names, list(data.levels))


def read_labels(table: Any) -> Labels:
    if isinstance(table, Boxes):
        return _of_ordinal(table)
    if isinstance(frame := nw.from_native(table, eager_only=True, pass_through=True), nw.DataFrame):
        return _of_frame(frame)
    # NumPy would turn the NaN in a list of words into the word "nan".
    array = np.asanyarray(table, object if isinstance(table, list | tuple) else None)
    if array.ndim != 2:
        raise ValueError(f"The codes must have shape (rows, variables), not {array.shape}.")
    return Labels([_column(column) for column in array.T], None, [None] * array.shape[1])


def is_numeric(levels: Sequence) -> bool:
    return not any(isinstance(level, str | bool) for level in levels)


def _checked(levels: Sequence, label: str) -> tuple:
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"There are {len(levels):,} levels in {label}, and the limit is {MAX_LEVELS:,}. "
            "Cut continuous values into bins first."
        )
    if not len(levels):
        raise ValueError(f"Nothing is observed in {label}. Drop it, or give its levels.")
    plain = list(map(_plain, levels))
    for level in plain:
        if isinstance(level, float) and math.isinf(level):
            raise ValueError(f"A value in {label} is infinite. Use NaN for a missing entry.")
        if not isinstance(level, str | int | float):
            raise ValueError(f"Labels are numbers, text or booleans, but {label} has {level!r}.")
    if len(set(plain)) < len(plain):
        raise ValueError(f"The levels of {label} repeat: {plain}.")
    return tuple(int(x) if isinstance(x, float) and x.is_integer() else x for x in plain)


def _occurring(column: np.ndarray, label: str) -> tuple:
    if column.dtype != object:
        return _checked(np.unique(column[~np.isnan(column)]).tolist(), label)
    try:
        found = _checked(list(set(column) - {None}), label)
    except TypeError:
        raise ValueError(f"Each entry of {label} must be one label.") from None
    return tuple(sorted(found, key=lambda level: (isinstance(level, str), level)))


def _declared(labels: Labels, given: Sequence | Mapping | None) -> Sequence[Sequence | None]:
    dim = len(labels.columns)
    if given is None:
        return labels.orders
    if isinstance(given, Mapping):
        chosen = {position(key, labels.names, dim): order for key, order in given.items()}
        return [chosen.get(j, order) for j, order in enumerate(labels.orders)]
    if not any(np.ndim(entry) for entry in given):
        return [given] * dim
    if len(given) != dim:
        raise ValueError(f"There are {dim} columns, but {len(given)} lists of levels.")
    return list(given)


def find_levels(labels: Labels, given: Sequence | Mapping | None) -> Levels:
    """The declared levels in their order, or else those that occur, sorted."""
    found = []
    for j, (column, order) in enumerate(zip(labels.columns, _declared(labels, given))):
        label = column_label(labels.names, j)
        found.append(_occurring(column, label) if order is None else _checked(order, label))
    return tuple(found)


def position(variable: int | str, names: Sequence[str] | None, dim: int) -> int:
    if isinstance(variable, int | np.integer) and -dim <= variable < dim:
        return int(variable) % dim
    if names and variable in names:
        return names.index(variable)
    known = f" or a name such as {names[0]!r}" if names else ""
    raise ValueError(f"There is no variable {variable!r}. Give a position below {dim}{known}.")


def _indices(column: np.ndarray, levels: tuple) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's index, and whether it is a label that the levels lack."""
    if column.dtype != object and is_numeric(levels):
        values = np.array(levels, float)
        order = np.argsort(values)
        index = order[np.searchsorted(values[order[:-1]], column)]
        known = values[index] == column
        return np.where(known, index, -1), ~known & ~np.isnan(column)
    lookup = {level: index for index, level in enumerate(levels)} | {None: -1}
    index = np.array([lookup.get(_plain(label), -2) for label in column.tolist()], int)
    return np.maximum(index, -1), index == -2


def encode(labels: Labels, levels: Levels, *, skip_unseen: bool = False, hint: str = "") -> Codes:
    codes = np.empty((len(labels.columns[0]), len(levels)), np.int32, order="F")
    for j, (column, known) in enumerate(zip(labels.columns, levels)):
        codes[:, j], unseen = _indices(column, known)
        if unseen.any() and not skip_unseen:
            row = int(unseen.argmax())
            listed = ", ".join(map(repr, known[:12])) + ", ..." * (len(known) > 12)
            raise ValueError(
                f"In row {row}, {column_label(labels.names, j)}: {_plain(column[row])!r} is not "
                f"among the levels {listed}.{hint}"
            )
    return codes


def decode(indices: np.ndarray, levels: tuple) -> np.ndarray:
    """Labels as floats if they are all numbers that a float holds, and otherwise as objects."""
    if is_numeric(levels) and max(map(abs, levels)) < 2**53:
        return np.array([*levels, np.nan])[indices]
    return np.array([*levels, None], object)[indices]
