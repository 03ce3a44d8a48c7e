"""Boxes from CSV, Excel and Parquet files."""

import collections
import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from qmix.data.boxes import Boxes
from qmix.data.cells import is_value
from qmix.data.columns import Roles, to_boxes
from qmix.data.frames import as_text, frame_table
from qmix.data.table import Table, check_headers
from qmix.storage import FilePath

MAX_TEXT_BYTES = 2**30

_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SEPARATORS = ";\t|,"
_DOUBLE_COLONS = re.compile(r"\s*(\w+::){2,}[\w.]+$", re.MULTILINE)
"""How MovieLens separates the cells of ratings.dat."""
_SUMMARIES = ("total", "totals", "sum", "grand total", "mean", "average")
_HEAD = 200_000
"""Characters that show a file's layout."""

Lines = list[tuple[int, list[str]]]
"""The rows that are not blank, each with its line number."""


class HeaderInDoubtError(ValueError):
    """The first row holds a number."""


def _filled(rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[tuple[int, list[str]]]:
    for line, row in rows:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield line, cells


def _split(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return _filled((reader.line_num, row) for row in reader)


def _separator(text: str) -> str:
    """The one that splits the most lines alike. The comma loses ties: it may mark decimals."""

    def regularity(separator: str) -> int:
        rows = itertools.islice(_split(text[:_HEAD], separator), 50)
        width, count = (
            collections.Counter(len(cells) for _, cells in rows).most_common(1) or [(1, 0)]
        )[0]
        return count if width > 1 else 0

    best = max(_SEPARATORS, key=regularity)
    return best if regularity(best) else ","


def _read_text(path: Path) -> str:
    too_large = f"{path} is larger than the limit of 1 GiB for text. Save it as Parquet."
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(too_large)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as stream:
            parts = iter(lambda: stream.read(MAX_TEXT_BYTES // 64), "")
            text = "".join(itertools.islice(parts, 65))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}.") from None
    if len(text) > MAX_TEXT_BYTES:
        raise ValueError(too_large)
    return text.replace("::", "\t") if _DOUBLE_COLONS.match(text) else text


def _sheet_lines(path: Path, sheet: str | None) -> Lines:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_path(path)
        sheets = {n: book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names}
        used = [name for name, cells in sheets.items() if cells.height]
        if sheet not in used and (sheet is not None or len(used) != 1):
            raise ValueError(f"{path} has data on the sheets {used}. Choose one with sheet=.")
        rows = sheets[sheet or used[0]].to_python(skip_empty_area=False)
    except CalamineError as error:
        raise ValueError(f"{path} cannot be read as a spreadsheet: {error}") from None
    texts = (
        [str(c).removesuffix(".0") if isinstance(c, float) else str(c) for c in row] for row in rows
    )
    return list(_filled(enumerate(texts, 1)))


def _header_index(lines: Lines) -> int:
    """The first row that fills the table's width; what stands above it is a title."""
    filled = [{k for k, cell in enumerate(cells) if cell} for _, cells in lines[:200]]
    counts = collections.Counter(itertools.chain(*filled[len(filled) // 2 :]))
    used = set(counts) - ({0} if len(counts) > 2 else set())  # an index column may have no name
    for index, ((_, cells), columns) in enumerate(zip(lines, filled)):
        if used <= columns:
            return index
        if (
            any(map(is_value, cells))
            and len(columns) > len(used) / 2
            and index
            and len(filled[index - 1]) > 1
        ):
            return index - 1
    return 0


def _is_summary(cell: str) -> bool:
    return cell.lower().rstrip(":") in _SUMMARIES


def _to_table(lines: Lines, header: bool | None, decimal: str | None) -> Table:
    if not lines:
        raise ValueError("The file is empty.")
    start = 0 if header is False else _header_index(lines)
    line, names = lines[start]
    if header is None and (number := next(filter(is_value, names), None)):
        raise HeaderInDoubtError(
            f"Line {line} should name the columns, but holds the number {number!r}. Give "
            "header=False if the file has no names, or header=True if these are the names. "
            "For one column with decimal commas, put its numbers in quotes."
        )
    body = lines[start + (header is not False) :]
    if not body:
        raise ValueError("The file has a header but no rows.")
    if header is False:
        names = [f"x{k + 1}" for k in range(len(names))]
    width = max(k for k, name in enumerate(names) if name) + 1
    for number, cells in body:
        if len(cells) < width or any(cells[width:]):
            raise ValueError(
                f"Line {number} has {len(cells)} cells, but line {line} names {width} columns. "
                "Remove notes, and quote cells that hold the separator."
            )
        if _is_summary(cells[0]):
            raise ValueError(
                f"Line {number} is a summary ({cells[0]!r}), not an observation. Remove it."
            )
    columns = zip(*(cells for _, cells in body))
    kept = [
        (name or f"unnamed {k + 1}", cells)
        for k, (name, cells) in enumerate(zip(names[:width], columns))
        if name or any(cells)
    ]
    check_headers([name for name, _ in kept])
    numbers = [number for number, _ in body]
    return Table(
        {name: np.array(cells, object) for name, cells in kept}, lines=numbers, decimal=decimal
    )


def _regular_table(text: str, separator: str, head: Table) -> Table | None:
    """The table of which `head` is the start, read by Arrow; None if any line needs a closer look.

    That is many times faster than reading by line, and equal cells share their memory.
    """
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    if '"' in text or not head.lines:
        return None
    first, names = head.lines[0], list(head.columns)
    try:
        parsed = arrow_csv.read_csv(
            pa.py_buffer(text.rstrip("\r\n").encode()),
            arrow_csv.ReadOptions(skip_rows=first - 1, column_names=names),
            arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    table = Table({}, lines=range(first, first + len(parsed)), decimal=head.decimal)
    for name in names:
        coded = parsed[name].dictionary_encode().combine_chunks()
        cells = as_text(coded.dictionary.to_pylist())
        if name == names[0] and any(not cell or _is_summary(cell) for cell in cells):
            return None
        table.columns[name] = cells[coded.indices.to_numpy()]
    return table


def _text_table(path: Path, header: bool | None, decimal: str | None) -> Table:
    text = _read_text(path)
    try:
        separator = _separator(text)
        if len(text) > 4 * _HEAD and len(lines := list(_split(text[:_HEAD], separator))) > 201:
            head = _to_table(lines[:-1], header, decimal)
            if table := _regular_table(text, separator, head):
                return table
        return _to_table(list(_split(text, separator)), header, decimal)
    except csv.Error as error:
        raise ValueError(f"{path} is not a valid CSV file: {error}.") from None


def read_table(
    path: FilePath,
    *,
    sheet: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
) -> Table:
    file = Path(path)
    if not file.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    if file.suffix.lower() in (".parquet", ".pq"):
        from pyarrow import parquet

        columns = parquet.read_table(file)
        index = [name for name in columns.column_names if name.startswith("__index_level_")]
        return frame_table(columns.drop_columns(index))
    if file.suffix.lower() in _SPREADSHEETS:
        return _to_table(_sheet_lines(file, sheet), header, decimal)
    return _text_table(file, header, decimal)


def read(
    path: FilePath,
    *,
    sheet: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    **roles: Unpack[Roles],
) -> Boxes:
    """Boxes from a CSV, Excel or Parquet file. Columns and options are as for `from_frame`.

    Args:
        path: A name that ends in .parquet or .xlsx, say. Anything else is UTF-8 text, separated
            by commas, semicolons, tabs or bars, and compressed if the name ends in .gz.
        sheet: Which sheet to read, if several hold data.
        header: False if no row names the columns; True if the names are numbers.
        decimal: "." or ",", where the cells leave it in doubt.
    """
    return to_boxes(read_table(path, sheet=sheet, header=header, decimal=decimal), **roles)
