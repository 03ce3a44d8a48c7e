"""Cells as people write them: `1.5`, `<0.5`, `> 10`, `[1, 2)`, `NA`, or nothing."""

import math
import re
from collections.abc import Iterable

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", ".", "?"}
_NOT_DETECTED = re.compile(r"n\.?\s?d\.?|bdl|<?\s*(lod|loq|mdl|dl|rl)|(non|not)[- ]?detect(ed)?")
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|∞)")
_LIMIT = re.compile(r"(<=?|≤|>=?|≥)\s*(.+)")
_INTERVAL = re.compile(r"[\[(](.+)[\])]")
_DECIMAL_COMMA = re.compile(
    r"[<>=≤≥\s]*[+\-\u2212]?\d*,\d+(e[+-]?\d+)?|[\[(].*\d,\d.*;.*|[\[(].*;.*\d,\d.*", re.I
)
_MAYBE_THOUSANDS = re.compile(r"[<>=≤≥\s]*[+\-\u2212]?[1-9]\d{0,2},\d{3}")


def is_missing(text: str) -> bool:
    return text.strip().lower() in _MISSING


def _number(text: str, decimal: str) -> float:
    written = text.strip().replace("\u2212", "-")
    if decimal == "," and "." in written:
        raise ValueError("has a point, but other cells have a decimal comma")
    written = written.replace(decimal, ".")
    if not _NUMBER.fullmatch(written):
        hint = ". Remove thousands separators, or give decimal=','" * bool(
            re.fullmatch(r"[-+\d.,\s']+", written) and re.search(r"\d[,\s']\d", written)
        )
        raise ValueError(
            f"is not a number, a limit such as <0.5 or an interval such as [1, 2){hint}"
        )
    return float(written.replace("∞", "inf"))


def parse_cell(text: str, decimal: str = ".") -> tuple[float, float]:
    """The cell's lower and upper bound. A ValueError says what the text is not."""
    text = text.strip().lower()
    if text in _MISSING:
        return math.nan, math.nan
    if _NOT_DETECTED.fullmatch(text):
        raise ValueError("has no detection limit. Write the limit in its place, as in <0.5")
    if limit := _LIMIT.fullmatch(text):
        value = _number(limit[2], decimal)
        return (-math.inf, value) if limit[1][0] in "<≤" else (value, math.inf)
    if interval := _INTERVAL.fullmatch(text):
        ends = re.split(r";|,\s" if decimal == "," else "[;,]", interval[1])
        if len(ends) == 2:
            return _number(ends[0], decimal), _number(ends[1], decimal)
    value = _number(text, decimal)
    return value, value


def is_value(text: str) -> bool:
    """Whether the text is a number, limit or interval, with either decimal mark."""
    for decimal in ".,":
        try:
            return not math.isnan(parse_cell(text, decimal)[0])
        except ValueError:
            continue
    return False


def decimal_mark(cells: Iterable[str]) -> str:
    """The comma if some cell is a number only with a decimal comma, and otherwise the point."""
    doubtful = None
    for cell in cells:
        if "," in cell and _DECIMAL_COMMA.fullmatch(cell.strip()):
            if not _MAYBE_THOUSANDS.fullmatch(cell.strip()):
                return ","
            doubtful = cell
    if doubtful:
        raise ValueError(
            f"The comma in {doubtful!r} may mark decimals or thousands. Give decimal=',' for "
            "decimals, or remove thousands separators."
        )
    return "."
