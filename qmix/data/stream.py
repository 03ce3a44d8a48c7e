"""Cell codes that stay on disk, and are read a slab at a time."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, final

import numpy as np

from qmix.data.boxes import Boxes
from qmix.data.checks import check_names, refuse_entries
from qmix.data.quantizer import Quantizer
from qmix.special.arrays import Numbers, namespace

_SLAB_ENTRIES = 2**21


class Codes(NamedTuple):
    """Rows as indices into a short table of boxes, which has a row for each code."""

    index: Numbers
    weights: Numbers
    table: Boxes

    def boxes(self) -> Boxes:
        xp, table = namespace(self.index), self.table
        index = self.index.astype(np.int32)
        names = ("lower", "upper", "width", "is_exact")
        looked_up = {name: xp.take_along_axis(getattr(table, name), index, 0) for name in names}
        return table.replace(weights=self.weights, **looked_up)


class _ParquetCodes:
    def __init__(self, source: Any, columns: Sequence[str] | None):
        from pyarrow import dataset, types

        found = dataset.dataset(source, format="parquet")
        known = [name for name in found.schema.names if not name.startswith("__index_level_")]
        self.files, self.names = found.files, list(columns or known)
        for name in self.names:
            if name not in known:
                raise ValueError(f"There is no column {name!r}. The columns are {known}.")
            kind = found.schema.field(name).type
            if not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
                raise ValueError(f"Column {name!r} holds {kind}, not codes. Choose with columns=.")
        self.shape = (found.count_rows(), len(self.names))

    def slabs(self, rows: int) -> Iterator[np.ndarray]:
        from pyarrow import parquet

        for path in self.files:
            with parquet.ParquetFile(path, pre_buffer=False) as file:
                if absent := set(self.names) - set(file.schema_arrow.names):
                    raise ValueError(f"{path} lacks the column {min(absent)!r}.")
                for batch in file.iter_batches(rows, columns=self.names, use_threads=False):
                    columns = [batch[name].to_numpy(zero_copy_only=False) for name in self.names]
                    yield np.stack(
                        [c.astype(float) if c.dtype == object else c for c in columns], 1
                    )


def _opened(source: Any, columns: Sequence[str] | None) -> Any:
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npy":
        return np.load(source, mmap_mode="r")
    return source if hasattr(source, "shape") else _ParquetCodes(source, columns)


@final
class Stream:
    """Rows of cell codes for `fit`, which never holds all of them in memory.

    Args:
        source: A Parquet file, a folder or list of them, a .npy file, or an array of shape
            (rows, dim) that can be sliced, such as a `numpy.memmap`.
        quantizer: What the codes stand for. Its thresholds are the same in every row.
        columns: For Parquet, the columns to use; by default all. For an array, its names.
        missing: A code that marks a missing entry, besides null and NaN.
    """

    def __init__(
        self,
        source: Any,
        quantizer: Quantizer,
        *,
        columns: Sequence[str] | None = None,
        missing: int | None = None,
    ):
        source = _opened(source, columns)
        columns = source.names if isinstance(source, _ParquetCodes) else columns
        self.source: Any = source
        if len(source.shape) not in (1, 2) or 0 in source.shape:
            raise ValueError(f"The codes must have shape (rows, dim), not {source.shape}.")
        if not isinstance(quantizer, Quantizer) or quantizer.thresholds.ndim > 2:
            raise ValueError("A stream needs a Quantizer whose thresholds do not vary by row.")
        self.missing = missing
        self.rows, self.dim = (*source.shape, 1)[:2]
        self.names = check_names(columns, self.dim)

        thresholds = np.asarray(quantizer.thresholds, float)
        if thresholds.ndim == 2 and len(thresholds) not in (1, self.dim):
            raise ValueError(
                f"The codes have {self.dim} columns, but the thresholds {len(thresholds)}."
            )
        self.highest = np.broadcast_to((thresholds < np.inf).sum(-1), self.dim)
        codes = np.minimum(np.arange(self.highest.max() + 2.0)[:, None], self.highest)
        codes[-1] = np.nan
        self.table = Quantizer(thresholds).boxes(codes, names=self.names)
        """The box of each code, and last that of a missing entry."""

    def _raw(self, rows: int) -> Iterator[np.ndarray]:
        if isinstance(self.source, _ParquetCodes):
            return self.source.slabs(rows)
        return (np.asarray(self.source[at : at + rows]) for at in range(0, self.rows, rows))

    def slabs(self) -> Iterator[np.ndarray]:
        """One pass: checked indices into `table`."""
        absent, done = self.table.rows - 1, 0
        for slab in self._raw(1 << (_SLAB_ENTRIES // self.dim).bit_length()):
            slab = slab.reshape(len(slab), self.dim)
            if slab.dtype.kind not in "biuf":
                raise ValueError(f"The codes must be whole numbers, not {slab.dtype}.")
            gaps = (
                (slab != slab) if self.missing is None else (slab != slab) | (slab == self.missing)
            )
            valid = (slab >= 0) & (slab <= self.highest)
            if slab.dtype.kind == "f":
                valid &= slab == np.round(slab)
            problem = "the quantizer has no such code. If it marks a gap, give it as missing="
            refuse_entries(~(valid | gaps), problem, self.names, first_row=done)
            index = np.where(gaps, 0, slab).astype(np.min_scalar_type(absent))
            index[gaps] = absent
            done += len(index)
            yield index
        if done != self.rows:
            raise ValueError(f"The stream had {self.rows} rows, and now has {done}.")
