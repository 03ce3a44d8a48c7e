"""The options of the commands."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

ALL = "*"


def _names(text: str, metavar: str = "NAMES") -> Any:
    return typer.Option(metavar=metavar, help=text)


Family = Annotated[str, _names("gaussian, t, skew-t, hyperbolic, nig or gh.", "NAME")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Levels = Annotated[list[str] | None, _names("Text levels in order, as low,mid,high.", "LABELS")]
Fixed = Annotated[list[str] | None, _names("Hold parameters, as df=3,loc=0.", "NAME=VALUE")]
Sheet = Annotated[str | None, _names("The sheet of a workbook.", "NAME")]
Decimal = Annotated[str | None, _names("The decimal mark, if it is in doubt.", "MARK")]
Header = Annotated[
    bool | None, typer.Option(help="Whether a row names the columns, if that is in doubt.")
]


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
    levels: Levels = None
    thresholds: Annotated[
        list[str] | None, _names("Read codes 0, 1, ... cut here, as -1,0,1.", "NUMBERS")
    ] = None
    rounded: Annotated[float | None, _names("Read numbers as rounded to this step.", "STEP")] = None
    log: Annotated[
        list[str] | None, _names("Take logarithms, of all columns or these.", "[NAMES]")
    ] = None
    fixed: Fixed = None
    structure: Annotated[
        str | None, _names("Of the scatter: diagonal, toeplitz or factor:K.", "NAME")
    ] = None
    accuracy: Annotated[
        float, _names("Integration error allowed, in standard errors.", "ERROR")
    ] = 0.1
    sheet: Sheet = None
    decimal: Decimal = None
    header: Header = None


@dataclasses.dataclass
class Completing:
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A table of users, items and ratings, or a fit saved as .json."
        ),
    ]
    test: Annotated[Path | None, _names("Score the fit on these ratings.", "FILE")] = None
    predict: Annotated[
        Path | None, _names("Print predictions for these users and items, as CSV.", "FILE")
    ] = None
    top: Annotated[int | None, _names("Print each user's best new items, as CSV.", "K")] = None
    users: Annotated[list[str] | None, _names("Recommend to these users only.", "IDS")] = None
    out: Annotated[Path | None, _names("Save the fit, for qmix.load.", "FILE")] = None
    json: Json = False
    columns: Annotated[
        list[str] | None, _names("The columns, if in doubt.", "USER,ITEM,RATING")
    ] = None
    rank: Annotated[int | None, _names("The most factors. By default 15.", "NUMBER")] = None
    family: Family = "gaussian"
    fixed: Fixed = None
    levels: Levels = None
    thresholds: Annotated[
        list[str] | None, _names("The cuts between levels. By default learned.", "NUMBERS")
    ] = None
    ridge: Annotated[float | None, _names("Fit the plain model with this ridge.", "NUMBER")] = None
    duplicates: Annotated[str, _names("error, or last to keep a pair's last rating.", "RULE")] = (
        "error"
    )
    sheet: Sheet = None
    decimal: Decimal = None
    header: Header = None
