"""The options that all commands share."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

ALL = "*"


def _names(text: str, metavar: str = "NAMES") -> Any:
    return typer.Option(metavar=metavar, help=text)


@dataclasses.dataclass
class Common:
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A CSV, Excel or Parquet table.")]
    weights: Annotated[str | None, _names("The column that counts each row.", "COLUMN")] = None
    columns: Annotated[
        list[str] | None, _names("The responses, as a,b,c. By default all the rest.")
    ] = None
    drop: Annotated[list[str] | None, _names("Columns to leave out.")] = None
    covariates: Annotated[list[str] | None, _names("Columns that shift the location.")] = None
    ordinal: Annotated[
        list[str] | None, _names("Estimate thresholds, for all columns or these.", "[NAMES]")
    ] = None
    levels: Annotated[
        list[str] | None, _names("Text levels in order, as low,mid,high.", "LABELS")
    ] = None
    thresholds: Annotated[
        list[str] | None, _names("Read codes 0, 1, ... cut here, as -1,0,1.", "NUMBERS")
    ] = None
    rounded: Annotated[float | None, _names("Read numbers as rounded to this step.", "STEP")] = None
    log: Annotated[
        list[str] | None, _names("Take logarithms, of all columns or these.", "[NAMES]")
    ] = None
    fixed: Annotated[list[str] | None, _names("Hold parameters, as df=3,loc=0.", "NAME=VALUE")] = (
        None
    )
    accuracy: Annotated[
        float, _names("Integration error allowed, in standard errors.", "ERROR")
    ] = 0.1
    sheet: Annotated[str | None, _names("The sheet of a workbook.", "NAME")] = None
    decimal: Annotated[str | None, _names("The decimal mark, if it is in doubt.", "MARK")] = None
    header: Annotated[
        bool | None, typer.Option(help="Whether a row names the columns, if that is in doubt.")
    ] = None
