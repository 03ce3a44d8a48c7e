"""Known thresholds, and the codes that they give."""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import numpy as np
from jax.typing import ArrayLike

from qmix.data.boxes import Boxes, as_complex, as_table, join_parts
from qmix.data.checks import refuse_entries
from qmix.special.arrays import (
    Numbers,
    as_array,
    is_complex,
    is_traced,
    namespace,
    real_and_imaginary,
)

MAX_BITS = 24


@final
class Quantizer(eqx.Module):
    """Gives code k to a value in [thresholds[k - 1], thresholds[k]). The outer cells are open.

    The real and imaginary parts of a complex value are cut apart, and give a complex code.

    Args:
        thresholds: Increasing along the last axis. Shape (cuts,), (dim, cuts), or
            (rows, dim, cuts) for dither. In a batch, a further first axis counts the problems.
            Pad with inf where a column has fewer cuts.
    """

    thresholds: Numbers

    def __init__(self, thresholds: ArrayLike | Sequence):
        cuts = as_array(thresholds)
        self.thresholds = cuts[None] if cuts.ndim == 0 else cuts
        if self.thresholds.ndim > 4 or self.thresholds.size == 0:
            raise ValueError(
                "Thresholds must have shape (cuts,), (dim, cuts) or (rows, dim, cuts), "
                f"or for a batch (problems, rows, dim, cuts), not {cuts.shape}."
            )
        if not is_traced(cuts):
            values = np.asarray(self.thresholds)
            rising = (values[..., 1:] > values[..., :-1]) | (values[..., 1:] == np.inf)
            bad = ~rising.all(-1) | np.isnan(values).any(-1)
            if bad.any():
                index = np.unravel_index(bad.argmax(), bad.shape)
                axes = ("problem", "row", "column")[-bad.ndim :]
                place = ", ".join(f"{axis} {i}" for axis, i in zip(axes, index))
                raise ValueError(
                    f"The thresholds of {place or 'every column'} must be sorted, strictly "
                    f"increasing numbers, but are {values[index]}."
                )

    @staticmethod
    def sign(threshold: ArrayLike | Sequence = 0.0) -> "Quantizer":
        """One bit: code 1 at or above `threshold`, a number or shape (dim,) or (rows, dim)."""
        return Quantizer(as_array(threshold)[..., None])

    @staticmethod
    def uniform(bits: int, low: ArrayLike | Sequence, high: ArrayLike | Sequence) -> "Quantizer":
        """Splits [low, high) into 2**bits equal cells; the first and last run on to infinity."""
        if bits != int(bits) or not 1 <= bits <= MAX_BITS:
            raise ValueError(f"bits must be a whole number from 1 to {MAX_BITS}, not {bits}.")
        start, end = as_array(low)[..., None], as_array(high)[..., None]
        if not is_traced(start, end) and not np.all(np.asarray(start) < np.asarray(end)):
            raise ValueError(f"low must be below high, but they are {low} and {high}.")
        share = (np.arange(1, 2 ** int(bits)) / 2 ** int(bits)).astype((end - start).dtype)
        return Quantizer(start + (end - start) * share)

    def _check_fits(self, table: Numbers, what: str) -> None:
        expected = self.thresholds.shape[:-1]
        sizes = zip(expected[::-1], table.shape[::-1])
        if len(expected) > table.ndim or any(size not in (1, given) for size, given in sizes):
            raise ValueError(
                f"The {what} have shape {table.shape}, but the thresholds are for rows and "
                f"columns of shape {expected}."
            )

    def __call__(self, x: ArrayLike | Sequence) -> Numbers:
        """Integer codes from 0 to cuts. Where x is NaN the code is NaN, or -1 under `jit`."""
        if is_complex(x):
            return as_complex(*map(self, real_and_imaginary(x)))
        values = as_array(x)
        xp = namespace(values, self.thresholds)
        cuts = self.thresholds
        if cuts.ndim == 1:
            codes = xp.searchsorted(cuts, values, side="right")
        else:
            table = as_table(values, "values")
            self._check_fits(table, "values")
            if cuts.ndim == 2 and xp is np:
                columns = np.broadcast_to(cuts, (table.shape[-1], cuts.shape[-1]))
                found = [np.searchsorted(c, table[..., j], "right") for j, c in enumerate(columns)]
                codes = np.stack(found, -1).reshape(values.shape)
            else:
                codes = (table[..., None] >= cuts).sum(-1).reshape(values.shape)
        missing = xp.isnan(values)
        if is_traced(codes, missing):
            return xp.where(missing, -1, codes)
        return xp.where(missing, np.nan, codes) if missing.any() else codes

    def boxes(
        self,
        codes: ArrayLike | Sequence,
        weights: ArrayLike | Sequence | None = None,
        *,
        names: Sequence[str] | None = None,
    ) -> Boxes:
        """The cells that `codes` stand for. NaN is missing."""
        if is_complex(codes):
            parts = (self.boxes(part, names=names) for part in real_and_imaginary(codes))
            return join_parts(*parts, weights=weights, names=names)
        table = as_table(codes, "codes")
        self._check_fits(table, "codes")
        cuts = self.thresholds.shape[-1]
        if not is_traced(table):
            table = np.asarray(table)  # so that float64 thresholds are not rounded
            valid = (table >= 0) & (table <= cuts) & (table == np.round(table))
            problem = f"the code is not a whole number from 0 to {cuts}"
            refuse_entries(~valid & ~np.isnan(table), problem, names)
        xp = namespace(table, self.thresholds)
        seen = table >= 0
        index = xp.where(seen, table, 0).astype(np.int32)[..., None]
        ends = xp.full_like(self.thresholds[..., :1], np.inf)
        edges = xp.concatenate([-ends, self.thresholds, ends], -1)
        edges = edges.reshape((1,) * (index.ndim - edges.ndim) + edges.shape)
        lower, upper = (
            xp.where(seen, xp.take_along_axis(edges, index + side, -1)[..., 0], np.nan)
            for side in (0, 1)
        )
        return Boxes(lower, upper, weights, names=names)
