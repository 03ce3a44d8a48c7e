"""Giving a table's columns their roles: responses of each kind, weights and covariates."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from qmix.data.boxes import Boxes
from qmix.data.cells import is_missing
from qmix.data.checks import check_bounds
from qmix.data.merge import distinct_rows
from qmix.data.ordinal import encode_levels
from qmix.data.quantizer import Quantizer
from qmix.data.table import Table

Names = str | Sequence[str]

_BOUND = re.compile(r"(?:(.+)[_ ])?(lower|upper)", re.I)
_IDENTIFIER = re.compile(
    r"(?i:(.*[_ .])?id|index|row|rownames?|case|subject|participant|respondent|unnamed.*)"
    r"|.*[a-z]I[dD]"
)
_COUNT = re.compile(r"weights?|counts?|freq|frequency|n", re.I)
_MOST_CATEGORIES = 100


class Roles(TypedDict, total=False):
    """The options of `from_frame` and `read`. Names match in any letter case.

    Attributes:
        columns: The responses. By default every column that has no other role.
        drop: Columns to leave out.
        ordinal: True for all responses, or some names, or names with their levels in order.
            Ordered categoricals and booleans are ordinal anyway.
        levels: The order of the labels in ordinal columns of text.
        weights: The column that counts how often each row was seen.
        covariates: Columns that shift the location. Text becomes an indicator for each category
            but the first.
        thresholds: Reads the responses as the codes of a quantizer with these thresholds.
        rounded: Reads plain numbers as rounded to this step.
        log: True to take logarithms of all responses that are not ordinal, or some names.
    """

    columns: Names | None
    drop: Names | None
    ordinal: bool | Names | Mapping[str, Sequence] | None
    levels: Sequence | None
    weights: str | None
    covariates: Names | None
    thresholds: Any
    rounded: float | None
    log: bool | Names | None


class _Response(NamedTuple):
    name: str
    lower: np.ndarray
    upper: np.ndarray
    levels: tuple | None = None


def _find(names: Names | Iterable[str] | None, known: Iterable[str]) -> list[str]:
    known, found = list(known), []
    for name in [names] if isinstance(names, str) else map(str, () if names is None else names):
        matches = [name] if name in known else [k for k in known if k.lower() == name.lower()]
        if len(matches) != 1:
            raise ValueError(
                f"There is no column {name!r} among {', '.join(map(repr, known[:40]))}."
            )
        found += matches
    return list(dict.fromkeys(found))


def _variables(headers: Iterable[str]) -> dict[str, list[str]]:
    """Each variable's columns: one, or its NAME_lower and NAME_upper."""
    matches = {header: _BOUND.fullmatch(header) for header in headers}
    sides = {((m[1] or "").lower(), m[2].lower()): header for header, m in matches.items() if m}
    variables: dict[str, list[str]] = {}
    for header, match in matches.items():
        pair = (
            [sides.get(((match[1] or "").lower(), side), "") for side in ("lower", "upper")]
            if match
            else [""]
        )
        if not all(pair):
            name, pair = header, [header]
        else:
            name = pair[0][: -len("_lower")] or "value"
        if variables.setdefault(name, pair) != pair:
            raise ValueError(f"{name!r} is both a column and a pair of bounds. Drop or rename one.")
    return variables


def _refuse_identifier(table: Table, name: str) -> None:
    if table.is_text(name):
        example = next(cell for cell in table.columns[name] if not is_missing(cell))
        if not re.fullmatch(r"n\.?d\.?", example, re.I):
            raise ValueError(
                f"Column {name!r} holds text, such as {example[:40]!r}. Leave it out with drop= or "
                "columns=, or name it in ordinal= and give its levels= in order."
            )
    values = table.bounds(name)[0]
    is_whole = bool(np.isfinite(values).all() and (values == np.round(values)).all())
    counts_rows = is_whole and len(values) >= 12 and (np.diff(values) == 1).all()
    if is_whole and (counts_rows or _IDENTIFIER.fullmatch(name)):
        raise ValueError(
            f"Column {name!r} looks like an identifier. Leave it out with drop=, or list it in "
            "columns= to fit it."
        )


def _ordinal(
    table: Table, name: str, order: Sequence | None, default: Sequence | None
) -> _Response:
    column = table.columns[name]
    order = table.orders.get(name) if order is None else order
    if order is None and table.is_text(name):
        order = default
    if column.dtype != object or (order is None and not table.is_text(name)):
        values = table.numbers(name)
        table.refuse(np.isinf(values), name, "the code is infinite")
    else:
        # A label such as "none" is a level where the order lists it, and missing otherwise.
        labels = {str(label).lower(): label for label in order or ()}
        labels |= {str(label): label for label in order or ()}
        known = {
            cell: labels.get(cell, labels.get(cell.lower(), None if is_missing(cell) else cell))
            for cell in set(column)
        }
        values = np.array([known[cell] for cell in column], object)
    codes, levels = encode_levels(values, order, f"column {name!r}")
    return _Response(name, codes, codes + 1, levels)


def _measured(table: Table, name: str, headers: list[str], roles: Roles) -> _Response:
    if len(headers) == 2:
        return _Response(name, *map(table.numbers, headers))  # pyright: ignore[reportArgumentType]
    if (bound := _BOUND.fullmatch(name)) and roles.get("columns") is None:
        other = "upper" if bound[2].lower() == "lower" else "lower"
        raise ValueError(f"Column {name!r} has no matching {name[:-5] + other!r}.")
    if (cuts := roles.get("thresholds")) is not None:
        boxes = Quantizer(cuts).boxes(table.numbers(name), names=[name])
        return _Response(name, boxes.lower[:, 0], boxes.upper[:, 0])
    lower, upper = table.bounds(name)
    if (step := roles.get("rounded")) is not None:
        plain = lower == upper
        boxes = Boxes.rounded(np.where(plain, lower, 0), step, names=[name])
        lower, upper = (
            np.where(plain, boxes.lower[:, 0], lower),
            np.where(plain, boxes.upper[:, 0], upper),
        )
    return _Response(name, lower, upper)


def _logarithm(table: Table, response: _Response) -> _Response:
    name, lower, upper, _ = response
    check_bounds(lower[:, None], upper[:, None], [name])
    table.refuse(upper <= 0, name, "the value is not positive, so it has no logarithm")
    with np.errstate(divide="ignore"):
        return _Response(f"log({name})", np.log(np.maximum(lower, 0)), np.log(upper))


def _covariates(table: Table, names: list[str]) -> dict[str, np.ndarray]:
    design = {}
    for name in names:
        column = table.columns[name]
        if column.dtype != object or not (table.is_text(name) or name in table.orders):
            design[name] = table.numbers(name)
            table.refuse(~np.isfinite(design[name]), name, "a covariate is missing or infinite")
            continue
        present = set(column)
        blank = [cell for cell in present if is_missing(cell) and cell.lower() != "none"]
        table.refuse(np.isin(column, blank), name, "a covariate is missing")
        categories = [
            c for c in map(str, table.orders.get(name) or sorted(present)) if c in present
        ]
        if len(categories) > _MOST_CATEGORIES:
            raise ValueError(
                f"The covariate {name!r} has {len(categories)} categories; "
                f"the limit is {_MOST_CATEGORIES}."
            )
        if len({c.lower() for c in categories}) < len(categories):
            raise ValueError(
                f"The covariate {name!r} has categories that differ only in letter case."
            )
        design |= {f"{name}={category}": (column == category) * 1.0 for category in categories[1:]}
    return design


def _refuse_counts(table: Table, responses: list[_Response], headers: list[str]) -> None:
    """A frequency table whose counts were fitted as a variable would give nonsense, silently."""
    for name in filter(_COUNT.fullmatch, headers):
        others = [r for r in responses if r.name not in (name, f"log({name})")]
        if others and not any((r.lower == r.upper).any() for r in others):
            counts = table.bounds(name)[0]
            bounds = np.nan_to_num(
                np.array([side for r in others for side in r[1:3]]).T, nan=np.inf
            )
            if (counts == np.abs(np.round(counts))).all() and len(distinct_rows(bounds)[0]) == len(
                counts
            ):
                raise ValueError(
                    f"Column {name!r} looks like the counts of a frequency table. Name it in "
                    "weights=, or list it in columns= to fit it."
                )


def to_boxes(table: Table, **roles: Unpack[Roles]) -> Boxes:
    if unknown := set(roles) - set(Roles.__annotations__):
        raise TypeError(
            f"Unknown option {unknown.pop()!r}. The options are {', '.join(Roles.__annotations__)}."
        )
    if roles.get("thresholds") is not None and roles.get("rounded") is not None:
        raise ValueError("Give thresholds= or rounded=, not both.")
    variables = _variables(table.columns)
    counts = _find(roles.get("weights"), table.columns)
    regressors = _find(roles.get("covariates"), table.columns)
    taken = counts + regressors + _find(roles.get("drop"), variables)
    is_chosen = roles.get("columns") is not None
    names = (
        _find(roles.get("columns"), variables)
        if is_chosen
        else [n for n in variables if n not in taken]
    )
    if twice := [name for name in names if name in taken]:
        raise ValueError(f"Column {twice[0]!r} is given two roles.")
    if not names:
        raise ValueError("No column is left to fit.")

    def among_responses(option: Any) -> list[str]:
        return names if option is True else _find(option or None, names)

    option = roles.get("ordinal")
    ordinal, logged = among_responses(option), among_responses(roles.get("log"))
    orders = dict(zip(ordinal, option.values())) if isinstance(option, Mapping) else {}
    responses = []
    for name in names:
        headers = variables[name]
        is_ordinal = len(headers) == 1 and (name in ordinal or name in table.orders)
        is_labelled = name in table.orders or (
            is_ordinal and (option is not True or table.is_text(name))
        )
        if len(headers) == 1 and not is_chosen and not is_labelled:
            _refuse_identifier(table, name)
        if is_ordinal:
            responses.append(_ordinal(table, name, orders.get(name), roles.get("levels")))
        else:
            response = _measured(table, name, headers, roles)
            responses.append(_logarithm(table, response) if name in logged else response)
    if not is_chosen and not counts:
        _refuse_counts(table, responses, [name for name in names if len(variables[name]) == 1])

    labels, lower, upper, levels = zip(*responses)
    weights = table.numbers(counts[0]) if counts else None
    boxes = Boxes(np.stack(lower, 1), np.stack(upper, 1), weights, names=labels).replace(
        levels=levels
    )
    if design := _covariates(table, regressors):
        boxes = boxes.with_covariates(np.stack(list(design.values()), 1), list(design))
    return boxes
