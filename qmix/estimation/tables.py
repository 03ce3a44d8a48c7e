"""Paragraphs and tables, printed as text or shown as HTML."""

import abc
import html
from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate


class Grid(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


Report = list[str | Grid]


def _render(grid: Grid, style: str) -> str:
    alignment = ("left", *["right"] * (len(grid.headers) - 1))
    return tabulate(grid.rows, grid.headers, style, disable_numparse=True, colalign=alignment)


class Printable(abc.ABC):
    @abc.abstractmethod
    def report(self) -> Report: ...

    def __repr__(self) -> str:
        return "\n\n".join(
            part if isinstance(part, str) else _render(part, "simple") for part in self.report()
        )

    def _repr_html_(self) -> str:
        return "\n".join(
            "<p>" + html.escape(part).replace("\n", "<br>") + "</p>"
            if isinstance(part, str)
            else _render(part, "html")
            for part in self.report()
        )
