"""What the commands that fit a family do."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from qmix import storage
from qmix.cli.options import ALL, Common
from qmix.cli.shared import (
    cache_compilations,
    check_outputs,
    held_values,
    split,
    thresholds_of,
    warn,
    write_csv,
)
from qmix.data.boxes import Boxes
from qmix.data.columns import to_boxes
from qmix.data.files import read_table
from qmix.data.table import Table, check_headers
from qmix.ecm.structure import structure_named
from qmix.estimation.compare import compare as compare_families
from qmix.estimation.fit import estimate
from qmix.families.names import FAMILIES, family_named


def _prepare(common: Common, *outputs: Path | None) -> tuple[Table, Boxes, dict[str, Any]]:
    """The table, its boxes, and the options for fitting. Refuses bad outputs before any work."""
    check_outputs([common.file], outputs)
    table = read_table(
        common.file, sheet=common.sheet, header=common.header, decimal=common.decimal
    )

    def names(option: list[str] | None) -> Any:
        is_all = option == [ALL] or (option == ["all"] and "all" not in table.columns)
        return True if is_all else split(option, table.columns)

    data = to_boxes(
        table,
        columns=split(common.columns, table.columns),
        drop=split(common.drop, table.columns),
        ordinal=names(common.ordinal),
        levels=split(common.levels),
        weights=common.weights,
        covariates=split(common.covariates, table.columns),
        thresholds=thresholds_of(common.thresholds),
        rounded=common.rounded,
        log=names(common.log),
    )
    cache_compilations()
    options = {"fixed": held_values(common.fixed), "structure": structure_named(common.structure)}
    return table, data, options | {"accuracy": common.accuracy}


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
        warn(result)
    print(json.dumps(result.to_dict(), default=str) if as_json else result)
    if picture and draw:
        with storage.replacing(picture) as draft:
            draw(result, data).savefig(draft)


def compare(common: Common, families: list[str] | None, as_json: bool) -> None:
    chosen = [family_named(name) for name in split(families) or FAMILIES]
    _, data, options = _prepare(common)
    comparison = compare_families(data, chosen, **options)
    print(json.dumps(storage.plain(comparison.table)) if as_json else comparison)


def impute(common: Common, family: str, out: Path | None) -> None:
    chosen = family_named(family)
    if out and out.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
        raise ValueError(f"impute writes CSV, so name the output .csv, not {out.suffix}.")
    table, data, options = _prepare(common, out)
    result = estimate(chosen, data, **options)
    warn(result)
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
        write_csv(columns, sys.stdout)
        return
    with storage.replacing(out) as draft, draft.open("w", encoding="utf-8", newline="") as stream:
        write_csv(columns, stream)
