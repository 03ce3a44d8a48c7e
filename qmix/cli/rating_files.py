"""Users, items and ratings from a table: a CSV, or MovieLens's u.data or ratings.dat."""

import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qmix.cli.options import Completing
from qmix.cli.shared import split
from qmix.data.cells import is_missing
from qmix.data.files import HeaderInDoubtError, read_table
from qmix.data.table import Table

_ROLES = (
    re.compile(r"(user|u|customer|reviewer|rater|member|student|person)(id|name)?"),
    re.compile(r"(item|i|movie|film|product|book|song|joke|game|question)(id|name)?|isbn|asin"),
    re.compile(r"(user|movie|book)?ratings?|scores?|stars?|grade|value|overall"),
)
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_AS_FLOAT = re.compile(rf"({_WHOLE_NUMBER.pattern})\.0")


class Rows(NamedTuple):
    users: list
    items: list
    ratings: Any
    table: Table

    def place(self, row: int) -> str:
        return f"row {row}" if self.table.lines is None else f"line {self.table.lines[row]}"


def as_id(cell: str | float) -> Any:
    """A whole number where that loses nothing; 007 stays text."""
    if isinstance(cell, str):
        return int(cell) if _WHOLE_NUMBER.fullmatch(cell) else cell or None
    return int(cell) if float(cell).is_integer() else cell


def _ids(table: Table, name: str) -> list:
    column = table.columns[name]
    if column.dtype != object:
        table.refuse(np.abs(column) >= 2**53, name, "store ids this large as text")
    cells = column.tolist()
    ids = {cell: as_id(cell) for cell in set(cells)}
    words = [cell for cell, found in ids.items() if isinstance(found, str)]
    if len(words) < len(ids) and all(map(is_missing, words)):
        ids |= dict.fromkeys(words)  # among numbers, NA is no name
    elif len(words) == len(ids) and all(map(_AS_FLOAT.fullmatch, words)):
        ids = {cell: as_id(cell.removesuffix(".0")) for cell in words}
    return list(map(ids.__getitem__, cells))


def _choose(table: Table, given: list[str] | None, count: int, is_named: bool) -> list[str]:
    """The columns of the user, the item and, if `count` is 3, the rating."""
    names = list(table.columns)
    if given:
        by_case = {name.casefold(): name for name in names} | dict(zip(names, names))
        chosen = [by_case.get(name) or by_case.get(name.casefold(), "") for name in given[:count]]
        if len(given) > 3 or "" in chosen or len(set(chosen)) < count:
            raise ValueError(f"columns= must name the user, item and rating among {names}.")
        return chosen
    keys = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    found = [[n for n, key in zip(names, keys) if role.fullmatch(key)] for role in _ROLES[:count]]
    if all(len(matches) == 1 for matches in found):
        return [matches[0] for matches in found]
    in_place = all(matches in ([], [name]) for matches, name in zip(found, names))
    width = len(names) - (not any(table.columns[names[-1]]))  # a separator may end each line
    if in_place and count <= width <= (count if is_named else 4):
        return names[:count]
    raise ValueError(
        f"Each row must hold a user, an item{' and a rating' * (count == 3)}, but the columns are "
        f"{names[:12]}. Name them in that order with columns=."
    )


def read_rows(path: Path, options: Completing, *, with_ratings: bool = True) -> Rows:
    header = options.header
    try:
        table = read_table(path, sheet=options.sheet, header=header, decimal=options.decimal)
    except HeaderInDoubtError:
        header = False
        table = read_table(path, sheet=options.sheet, header=False, decimal=options.decimal)
    given = split(options.columns)
    user, item, *rest = _choose(table, given, 2 + with_ratings, is_named=header is not False)
    ratings: Any = None
    for name in rest:
        # A comma in an id or a title says nothing about the decimal mark.
        alone = dataclasses.replace(table, columns={name: table.columns[name]})
        if alone.is_text(name):
            ratings = [None if is_missing(cell) else cell for cell in alone.columns[name]]
        else:
            ratings = alone.numbers(name)
    return Rows(_ids(table, user), _ids(table, item), ratings, table)
