"""Boxes from pandas, polars and Arrow tables."""

from typing import Any, Unpack

import narwhals.stable.v2 as nw
import numpy as np

from qmix.data.boxes import Boxes
from qmix.data.columns import Roles, to_boxes
from qmix.data.table import Table, check_headers


def as_text(cells: Any) -> np.ndarray:
    return np.array(["" if cell is None else str(cell).strip() for cell in cells], object)


def frame_table(frame: Any) -> Table:
    try:
        wrapped = nw.from_native(frame, eager_only=True)
    except TypeError:
        raise ValueError(
            f"Expected a pandas, polars or Arrow table, not {type(frame).__name__}."
        ) from None
    names = [str(name).strip() for name in wrapped.columns]
    check_headers(names)
    if not len(wrapped):
        raise ValueError("The table has no rows.")
    table = Table({})
    for name, series in zip(names, wrapped.iter_columns()):
        if series.dtype.is_numeric():
            table.columns[name] = np.asarray(series.cast(nw.Float64).to_numpy(), float)
            continue
        cells = [
            None if null else cell
            for cell, null in zip(series.to_list(), series.is_null().to_list())
        ]
        table.columns[name] = as_text(cells)
        if nw.is_ordered_categorical(series):
            table.orders[name] = series.cat.get_categories().to_list()
        elif series.dtype == nw.Boolean:
            table.orders[name] = [False, True]
    return table


def from_frame(frame: Any, **roles: Unpack[Roles]) -> Boxes:
    """Boxes from a pandas, polars or Arrow table, with its column names.

    A column may hold numbers, text such as `<0.5` or `[1, 2)`, or an ordered categorical. Columns
    `NAME_lower` and `NAME_upper` are one variable. `Roles` lists the options.
    """
    return to_boxes(frame_table(frame), **roles)
