"""The entries' expected squared residuals, or energies, and their histogram.

The log density of the noise is convex in the energy. It is interpolated linearly between nodes,
16 to an octave, which keeps it convex and moves it by about 1e-4. The interpolated likelihood is
exactly that of a weighted sample at the nodes. So the mixture is updated at a cost that does not
depend on the matrix, no entry needs a logarithm or a power, and EM still never descends.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from qmix.models.sweep import Factors
from qmix.special.arrays import Numbers, namespace
from qmix.special.sums import full_precision

_BITS = 4
_NODES_IN_BLOCK = 1280


def energies(values: Numbers, left: Factors, right: Factors) -> Float[Numbers, "rows columns"]:
    """E (y - u . v)^2 for each entry."""
    xp = namespace(values, left, right)
    with full_precision():
        squares = (values - left.mean @ right.mean.T) ** 2
        if left.covariance is None or right.covariance is None:
            return squares
        i, j = np.triu_indices(left.mean.shape[1])
        of_rows = xp.hstack([left.second_moment()[:, i, j], left.covariance[:, i, j]])
        of_columns = xp.hstack([right.covariance[:, i, j], right.mean[:, i] * right.mean[:, j]])
        return squares + xp.maximum(of_rows @ (of_columns * np.tile(2 - (i == j), 2)).T, 0)


def nodes_between(least: float, most: float) -> Float[np.ndarray, " nodes"]:
    """Every float that has only `_BITS` bits after the point, over that range at least."""
    first = math.floor(math.log2(least))
    count = (math.log2(most) - first + 1) * 2**_BITS
    octave, part = np.divmod(
        np.arange(_NODES_IN_BLOCK * math.ceil(count / _NODES_IN_BLOCK)), 2**_BITS
    )
    return np.ldexp(1 + part / 2**_BITS, first + octave)


class Histogram(NamedTuple):
    interval: Int[Array, "rows columns"]
    """The node below each entry's energy. A missing entry has the last."""
    masses: Float[Array, " nodes"]

    def slopes(self, nodes: Array, heights: Array) -> Float[Array, "rows columns"]:
        """The slope at each entry of the line through the heights. A missing entry has 0."""
        slopes = jnp.append(jnp.diff(heights) / jnp.diff(nodes), 0)
        return slopes.at[self.interval].get(mode="promise_in_bounds", wrap_negative_indices=False)


def histogram(energy: Array, is_seen: Array, nodes: Array) -> Histogram:
    """Shares each entry between the two nodes around it. A float's leading bits name the lower."""
    integer, shift = f"int{8 * nodes.dtype.itemsize}", jnp.finfo(nodes.dtype).nmant - _BITS
    inside = jnp.where(energy < nodes[-2], jnp.maximum(energy, nodes[0]), nodes[-2])
    bits = lax.bitcast_convert_type(inside, integer) - lax.bitcast_convert_type(nodes[0], integer)
    interval = jnp.where(is_seen, bits >> shift, len(nodes) - 1).astype(jnp.int32)
    above = (bits & (2**shift - 1)).astype(nodes.dtype) / 2**shift
    parts = jnp.stack([1 - above, above], -1)
    sums = jnp.zeros((len(nodes), 2), nodes.dtype)
    sums = sums.at[interval].add(parts, mode="promise_in_bounds", wrap_negative_indices=False)[:-1]
    return Histogram(interval, jnp.append(sums[:, 0], 0) + jnp.insert(sums[:, 1], 0, 0))
