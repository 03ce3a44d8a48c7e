"""Ratings, checked and numbered."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Int

from qmix.models.ratings.ids import Ids, as_list, is_absent

Codes = Int[np.ndarray, " ratings"]
Place = Callable[[int], str]
"""Names a row in a message."""


class Ratings(NamedTuple):
    """Sorted by user, then by item."""

    user: Codes
    item: Codes
    level: Codes
    users: Ids
    items: Ids
    levels: list
    notes: list[str]


def row_number(row: int) -> str:
    return f"row {row}"


def _ordered_levels(ratings: Any, seen: list, levels: Any) -> list:
    series = nw.from_native(ratings, series_only=True, pass_through=True)
    if levels is None and isinstance(series, nw.Series) and nw.is_ordered_categorical(series):
        levels = series.cat.get_categories().to_list()
    if levels is None:
        if words := [value for value in seen if not is_number(value)]:
            raise ValueError(
                f"The rating {words[0]!r} is not a number. For words, give their order, as in "
                "levels=['low', 'mid', 'high']."
            )
        return sorted(seen)
    given = as_list(levels, "levels")
    if len(distinct := Ids(given)) < len(given) or any(map(is_absent, given)):
        raise ValueError(f"levels must all be different, and none missing: {given}.")
    if all(map(is_number, distinct.labels)) and distinct.labels != sorted(distinct.labels):
        raise ValueError(f"levels that are numbers must increase: {given}.")
    return distinct.labels


def is_number(value: Any) -> bool:
    return hasattr(value, "__float__")


def level_codes(ratings: Any, levels: Any, place: Place) -> tuple[Codes, list]:
    """Each rating's position among the levels, or -1 if it is missing; and those levels."""
    values = as_list(ratings, "ratings")
    if hasattr(ratings, "dtype") and getattr(ratings.dtype, "kind", None) == "f":
        values = [value if value == value else None for value in values]  # every NaN is distinct
    seen = Ids(values)
    codes = seen.find(values)
    present = [value for value in seen.labels if not is_absent(value)]
    order = Ids(_ordered_levels(ratings, present, levels))
    positions = np.append(order.find(seen.labels), np.int32(-1))
    for code, value in enumerate(seen.labels):
        if is_absent(value):
            positions[code] = -1
        elif positions[code] == len(order) or value in (np.inf, -np.inf):
            problem = "infinite" if positions[code] < len(order) else "not among the levels"
            row = int((codes == code).argmax())
            raise ValueError(f"In {place(row)}: the rating {value!r} is {problem}.")
    return positions[codes], order.labels


def _numbered(values: Any, name: str, rated: np.ndarray, place: Place) -> tuple[Codes, Ids]:
    values = as_list(values, f"{name}s")
    if len(values) != len(rated):
        raise ValueError(f"There are {len(values)} {name}s for {len(rated)} ratings.")
    kept = values if rated.all() else list(itertools.compress(values, rated))
    ids = Ids(kept)
    if any(map(is_absent, ids.labels)):
        row = next(row for row, value in enumerate(values) if rated[row] and is_absent(value))
        raise ValueError(f"In {place(row)}: the {name} is missing.")
    return ids.find(kept), ids


def check_ratings(
    users: Any, items: Any, ratings: Any, levels: Any, duplicates: str, place: Place = row_number
) -> Ratings:
    if duplicates not in ("error", "last"):
        raise ValueError(f"duplicates must be 'error' or 'last', not {duplicates!r}.")
    level, levels = level_codes(ratings, levels, place)
    rated = level >= 0
    user, user_ids = _numbered(users, "user", rated, place)
    item, item_ids = _numbered(items, "item", rated, place)
    if not rated.any():
        raise ValueError("There are no ratings" + (": all are missing." if len(rated) else "."))
    notes = [] if rated.all() else [f"Missing ratings were left out: {(~rated).sum():,}."]
    for name, ids in (("users", user_ids), ("items", item_ids)):
        if twins := ids.lookalikes():
            notes.append(f"The ids {twins[0]!r} and {twins[1]!r} look alike, but are two {name}.")

    pair = user.astype(np.int64) * len(item_ids) + item
    order = np.argsort(pair, kind="stable")
    repeated = np.flatnonzero(np.diff(pair[order]) == 0)
    if len(repeated) and duplicates == "error":
        at = repeated[order[repeated + 1].argmin()]
        first, second = np.flatnonzero(rated)[order[at : at + 2]]
        raise ValueError(
            f"User {user_ids.labels[user[order[at]]]!r} rates item "
            f"{item_ids.labels[item[order[at]]]!r} twice, in {place(int(first))} and "
            f"{place(int(second))}. Remove duplicates, or give duplicates='last'."
        )
    if len(repeated):
        order = np.delete(order, repeated)
        notes.append(f"Ratings replaced by a later duplicate: {len(repeated):,}.")
    return Ratings(user[order], item[order], level[rated][order], user_ids, item_ids, levels, notes)
