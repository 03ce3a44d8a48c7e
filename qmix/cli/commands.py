"""What the commands do."""

import csv
import json
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

import jax
import numpy as np
import platformdirs

from qmix import storage
from qmix.cli.options import ALL, Common
from qmix.data.boxes import Boxes
from qmix.data.cells import is_value
from qmix.data.columns import to_boxes
from qmix.data.files import read_table
from qmix.data.table import Table, check_headers
from qmix.estimation.compare import compare as compare_families
from qmix.estimation.fit import estimate
from qmix.estimation.result import Fit
from qmix.families.names import FAMILIES, family_named


def _split(options: list[str] | None, whole: Iterable[str] = ()) -> list[str] | None:
    """Splits at commas, except in a value that is one of the `whole` names."""
    if not options:
        return None
    return [
        part.strip() for text in options for part in ([text] if text in whole else text.split(","))
    ]


def _number(text: str, option: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{option} needs numbers, not {text!r}.") from None


def _cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("qmix"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        warnings.filterwarnings("ignore", ".*persistent compilation cache")


def _prepare(common: Common, *outputs: Path | None) -> tuple[Table, Boxes, dict[str, Any]]:
    """The table, its boxes, and the options for fitting. Refuses bad outputs before any work."""
    taken = [common.file.resolve()]
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise ValueError(f"Writing {path} would overwrite the input or another output.")
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise ValueError(f"{path} is not a file in a folder that exists.")
        taken.append(path.resolve())
    table = read_table(
        common.file, sheet=common.sheet, header=common.header, decimal=common.decimal
    )

    def names(option: list[str] | None) -> Any:
        is_all = option == [ALL] or (option == ["all"] and "all" not in table.columns)
        return True if is_all else _split(option, table.columns)

    cuts = _split(common.thresholds)
    data = to_boxes(
        table,
        columns=_split(common.columns, table.columns),
        drop=_split(common.drop, table.columns),
        ordinal=names(common.ordinal),
        levels=_split(common.levels),
        weights=common.weights,
        covariates=_split(common.covariates, table.columns),
        thresholds=cuts and [_number(cut, "--thresholds") for cut in cuts],
        rounded=common.rounded,
        log=names(common.log),
    )
    pairs = (text.partition("=") for text in _split(common.fixed) or ())
    fixed = {name.strip(): _number(value, "--fixed") for name, _, value in pairs}
    _cache_compilations()
    return table, data, {"fixed": fixed, "accuracy": common.accuracy}


def _warn(result: Fit) -> None:
    if not result.converged:
        print(f"qmix: the fit's status is {result.status}. {result.notes[0]}", file=sys.stderr)


def fit(
    common: Common, family: str, as_json: bool, out: Path | None, picture: Path | None, stderr: bool
) -> None:
    chosen, draw = family_named(family), None
    if picture:
        from qmix.plot import overview as draw

        if picture.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg", ".jpeg"):
            raise ValueError(
                f"The name of the plot must end in .png, .pdf, .svg or .jpg: {picture}."
            )
    _, data, options = _prepare(common, out, picture)
    result = estimate(chosen, data, **options)
    if stderr:
        _ = result.stderr
    if out:
        result.save(out)
    if as_json:
        _warn(result)
    print(json.dumps(result.to_dict(), default=str) if as_json else result)
    if picture and draw:
        with storage.replacing(picture) as draft:
            draw(result, data).savefig(draft)


def compare(common: Common, families: list[str] | None, as_json: bool) -> None:
    chosen = [family_named(name) for name in _split(families) or FAMILIES]
    _, data, options = _prepare(common)
    comparison = compare_families(data, chosen, **options)
    print(json.dumps(storage.plain(comparison.table)) if as_json else comparison)


def _spreadsheet_text(cell: Any) -> str:
    """A cell that no spreadsheet will run as a formula."""
    if isinstance(cell, float):
        return "" if np.isnan(cell) else repr(cell).removesuffix(".0")
    text = str(cell)
    return "'" + text if text.startswith(tuple("=+-@\t\r")) and not is_value(text) else text


def _write_csv(columns: list[tuple[str, list]], stream: TextIO) -> None:
    rows = zip(*([name, *cells] for name, cells in columns))
    csv.writer(stream, lineterminator="\n").writerows(map(_spreadsheet_text, row) for row in rows)


def impute(common: Common, family: str, out: Path | None) -> None:
    chosen = family_named(family)
    if out and out.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
        raise ValueError(f"impute writes CSV, so name the output .csv, not {out.suffix}.")
    table, data, options = _prepare(common, out)
    result = estimate(chosen, data, **options)
    _warn(result)
    mean, std = result.impute(data)
    shares = result.level_probabilities(data) if any(result.levels) else {}
    columns = [(name, cells.tolist()) for name, cells in table.columns.items()]
    for j, (name, labels) in enumerate(zip(data.names or (), result.levels)):
        columns += [(f"{name}_mean", mean[:, j].tolist()), (f"{name}_sd", std[:, j].tolist())]
        if labels:
            medians = (np.cumsum(shares[name], 1)[:, :-1] < 0.5).sum(1)
            columns.append((f"{name}_level", [labels[k] for k in medians]))
    check_headers([name for name, _ in columns])
    if out is None:
        _write_csv(columns, sys.stdout)
        return
    with storage.replacing(out) as draft, draft.open("w", encoding="utf-8", newline="") as stream:
        _write_csv(columns, stream)
