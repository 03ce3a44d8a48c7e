"""A table of named columns, as read from a file or a frame and before it becomes boxes."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from qmix.data.cells import decimal_mark, is_missing, is_value, parse_cell


@dataclasses.dataclass
class Table:
    """Columns that are float arrays, or object arrays of text.

    Attributes:
        orders: The levels of the columns that are ordered categories.
        lines: Each row's line in its file. Without them, messages count rows from 0.
        decimal: The decimal mark of the text, if the user gave it.
    """

    columns: dict[str, np.ndarray]
    orders: dict[str, list] = dataclasses.field(default_factory=dict)
    lines: Sequence[int] | None = None
    decimal: str | None = None

    def place(self, row: int, name: str) -> str:
        where = f"row {row}" if self.lines is None else f"row {row} (line {self.lines[row]})"
        return f"In {where}, column {name!r}"

    def refuse(self, bad: np.ndarray, name: str, problem: str) -> None:
        if bad.any():
            raise ValueError(f"{self.place(int(bad.argmax()), name)}: {problem}.")

    def is_text(self, name: str) -> bool:
        """Whether the column holds words, rather than numbers with perhaps a few slips."""
        column = self.columns[name]
        if column.dtype != object:
            return False
        cells = list(itertools.islice((cell for cell in column if not is_missing(cell)), 1000))
        return bool(cells) and not any(map(is_value, cells))

    @functools.cached_property
    def _decimal(self) -> str:
        texts = (column for column in self.columns.values() if column.dtype == object)
        return self.decimal or decimal_mark(itertools.chain.from_iterable(texts))

    def bounds(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        column = self.columns[name]
        if column.dtype != object:
            return column, column
        decimal = self._decimal
        if decimal == "." and "_" not in "".join(column):
            try:
                return (values := column.astype(float)), values
            except ValueError:
                pass  # not all plain numbers
        parsed: dict[str, tuple[float, float]] = {}
        for row, cell in enumerate(column):
            try:
                if cell not in parsed:
                    parsed[cell] = parse_cell(cell, decimal)
            except ValueError as error:
                raise ValueError(f"{self.place(row, name)}: {cell[:60]!r} {error}.") from None
        lower, upper = np.array([parsed[cell] for cell in column]).T
        return lower, upper

    def numbers(self, name: str) -> np.ndarray:
        lower, upper = self.bounds(name)
        self.refuse((lower != upper) & ~np.isnan(lower), name, "a plain number is needed here")
        return lower


def check_headers(names: Sequence[str]) -> None:
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise ValueError(f"Two columns are named {repeated[0]!r}.")
