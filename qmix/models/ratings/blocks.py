"""Ratings grouped by user or by item into short blocks, so that sums become matrix products.

NumPy multiplies such small matrices twice as fast as XLA does on a CPU, and compiles nothing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

WIDTH = 16
CHUNK = 8192
"""Ratings worked on at once: their arrays stay in a core's cache."""


class Blocks(NamedTuple):
    """Each block holds ratings of one owner. Its spare places hold the number of ratings."""

    places: Int[np.ndarray, "blocks width"]
    owners: Int[np.ndarray, " blocks"]

    @staticmethod
    def of(owner: Int[np.ndarray, " ratings"]) -> "Blocks":
        counts = np.bincount(owner)
        blocks = -(-counts // WIDTH)
        spare = blocks * WIDTH - counts
        places = np.full(blocks.sum() * WIDTH, len(owner), np.int32)
        slots = np.arange(len(owner)) + np.repeat(np.cumsum(spare) - spare, counts)
        places[slots] = np.argsort(owner, kind="stable")
        return Blocks(places.reshape(-1, WIDTH), np.repeat(np.arange(len(counts)), blocks))

    def chunks(self) -> Iterator["Blocks"]:
        step = CHUNK // WIDTH
        for start in range(0, len(self.owners), step):
            yield Blocks(self.places[start : start + step], self.owners[start : start + step])

    def add(self, values: Float[np.ndarray, "blocks ..."], totals: np.ndarray) -> None:
        """Adds each block's values to its owner's totals."""
        first, count = self.owners[0], len(self.owners)
        ones = (np.ones(count, values.dtype), self.owners - first, np.arange(count + 1))
        sums = sparse.csc_array(ones) @ values.reshape(count, -1)
        totals[first : first + len(sums)] += sums.reshape(-1, *values.shape[1:])
