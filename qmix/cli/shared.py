"""What the commands share: lists in options, the cache, warnings, and writing CSV."""

import csv
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

import jax
import numpy as np
import platformdirs

from qmix.data.cells import is_value
from qmix.estimation.outcome import Outcome


def split(options: list[str] | None, whole: Iterable[str] = ()) -> list[str] | None:
    """Splits at commas, except in a value that is one of the `whole` names."""
    if not options:
        return None
    return [
        part.strip() for text in options for part in ([text] if text in whole else text.split(","))
    ]


def number(text: str, option: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{option} needs numbers, not {text!r}.") from None


def cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("qmix"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # JAX's default of a second would keep none of the programs on a fast machine.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    warnings.filterwarnings("ignore", ".*persistent compilation cache")


def warn(result: Outcome) -> None:
    if not result.converged:
        print(f"qmix: the fit's status is {result.status}. {result.notes[0]}", file=sys.stderr)


def _spreadsheet_text(cell: Any) -> str:
    """A cell that no spreadsheet will run as a formula."""
    if isinstance(cell, float):
        return "" if np.isnan(cell) else repr(cell).removesuffix(".0")
    text = str(cell)
    return "'" + text if text.startswith(tuple("=+-@\t\r")) and not is_value(text) else text


def write_csv(columns: list[tuple[str, list]], stream: TextIO) -> None:
    rows = zip(*([name, *cells] for name, cells in columns))
    csv.writer(stream, lineterminator="\n").writerows(map(_spreadsheet_text, row) for row in rows)


def check_outputs(inputs: Iterable[Path | None], outputs: Iterable[Path | None]) -> None:
    taken = [path.resolve() for path in filter(None, inputs)]
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise ValueError(f"Writing {path} would overwrite the input or another output.")
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise ValueError(f"{path} is not a file in a folder that exists.")
        taken.append(path.resolve())


def held_values(option: list[str] | None) -> dict[str, float]:
    pairs = (text.partition("=") for text in split(option) or ())
    return {name.strip(): number(value, "--fixed") for name, _, value in pairs}


def thresholds_of(option: list[str] | None) -> list[float] | None:
    cuts = split(option)
    return [number(cut, "--thresholds") for cut in cuts] if cuts else None
