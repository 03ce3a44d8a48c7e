"""Users' and items' ids, which may be any hashable values."""

import datetime
import decimal
import itertools
import unicodedata
import uuid
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Int

_TAGS: dict[type, tuple[Callable, Callable]] = {
    tuple: (lambda parts: to_json(parts), lambda parts: tuple(from_json(parts))),
    frozenset: (lambda parts: to_json(parts), lambda parts: frozenset(from_json(parts))),
    float: (repr, float),
    bytes: (bytes.hex, bytes.fromhex),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    decimal.Decimal: (str, decimal.Decimal),
    uuid.UUID: (str, uuid.UUID),
}


def _native(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    return value.item() if isinstance(value, np.generic) else value


def as_list(values: Any, name: str) -> list:
    """A sequence as a list, without the coercion to one type that NumPy would make."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise ValueError(f"{name} must be a sequence, not {values!r}.")
    if (ndim := getattr(values, "ndim", 1)) != 1:
        raise ValueError(f"{name} must have one dimension, not {ndim}.")
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        values = values.astype("datetime64[us]")
    for method in ("tolist", "to_list", "to_pylist"):
        if hasattr(values, method):
            return getattr(values, method)()
    return list(values)


def is_absent(value: Any) -> bool:
    """None, NaN, or pandas' NA, which has no truth value."""
    try:
        return value is None or bool(value != value)
    except TypeError:
        return True


class Ids:
    """Numbers the distinct values in order of appearance. All others share the next number."""

    def __init__(self, values: Iterable[Hashable]):
        try:
            self.labels = [_native(value) for value in dict.fromkeys(values)]
        except TypeError as error:
            raise ValueError(f"Ids must be hashable: {error}.") from None
        self.numbers = {label: number for number, label in enumerate(self.labels)}

    def __len__(self) -> int:
        return len(self.labels)

    def find(self, values: list) -> Int[np.ndarray, " values"]:
        found = map(self.numbers.get, values, itertools.repeat(len(self)))
        try:
            return np.fromiter(found, np.int32, len(values))
        except TypeError as error:
            raise ValueError(f"Ids must be hashable: {error}.") from None

    def lookalikes(self) -> tuple[str, str] | None:
        """The first two that differ only in letter case, Unicode form, padding or a final stop."""
        spellings: dict[str, str] = {}
        for label in self.labels:
            if isinstance(label, str):
                plain = unicodedata.normalize("NFKC", label).casefold().strip(" .")
                if (first := spellings.setdefault(plain, label)) != label:
                    return first, label
        return None


def to_json(labels: Iterable) -> list:
    """Values whose type JSON would lose are tagged with it."""

    def encode(label: Any) -> Any:
        label = _native(label)
        if label is None or isinstance(label, str | int):
            return label
        for kind, (write, _) in _TAGS.items():
            if isinstance(label, kind):
                return {kind.__name__: write(label)}
        raise ValueError(
            f"The id {label!r} cannot be saved. Use numbers, text, bytes, dates, UUIDs or tuples."
        )

    return [encode(label) for label in labels]


def from_json(labels: list) -> list:
    readers = {kind.__name__: read for kind, (_, read) in _TAGS.items()}

    def decode(tagged: dict) -> Any:
        ((name, value),) = tagged.items()
        return readers[name](value)

    return [decode(label) if isinstance(label, dict) else label for label in labels]
