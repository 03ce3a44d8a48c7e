"""Quasi-Monte Carlo points: one lattice sequence, shifted at random for each row.

The first 2^m points form a rank-1 lattice for every m, so a point count can be doubled, or be a
traced value, without a table. After the tent map they come in antithetic pairs.
"""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt32

# From benchmarks/search_lattice.py.
# fmt: off
_GENERATOR = np.array([
    1, 15946131, 15331651, 13439527, 7829365, 13315433, 3614843, 14816539, 2556297, 4597413,
    1614387, 15534167, 11189917, 7234513, 9148641, 5453973, 10803631, 16348951, 16553081, 6771703,
    5267015, 2023759, 175393, 4289795, 5510179, 492687, 9757497, 54945, 10114435, 9234611, 7895819,
    4112197, 9505499, 12786937, 3458325, 3919851, 4485833, 14629947, 8073645, 9477393, 10884305,
    11463453, 1254759, 5644423, 16568089, 11406733, 13127091, 16415729, 9087451, 15335605, 5300747,
    13076749, 7421701, 9432877, 465611, 12309439, 13873489, 830879, 4881713, 14173653, 5429629,
    3317169, 13606613, 14603165, 13303543, 13076497, 11919895, 8187285, 588873, 951899, 896645,
    5926833, 7784965, 14311339, 4217689, 3720761, 7886897, 4900669, 14149123, 9405979, 8273845,
    4342669, 1383393, 11922969, 1697501, 12125289, 8843163, 8523945, 7861345, 4078183, 538067,
    3860411, 7912049, 3243713, 8464371, 1521653, 14795491, 1881629, 7349975, 5808851, 13599405,
    14630757, 9152041, 14425873, 11617697, 12432811, 10551877, 15247421, 3204167, 15016819,
    10629065, 16518749, 5231623, 1264029, 12340417, 13590857, 14436429, 881241, 3476933, 8308679,
    14116161, 14790473, 6522661, 16371363, 12586517, 8959303, 9310957, 8738773, 13071771, 1667553,
], np.uint32)
# fmt: on

MAX_POINTS = 2**24


def _reverse_bits(index: UInt32[Array, " points"]) -> UInt32[Array, " points"]:
    bit = jnp.arange(32, dtype=jnp.uint32)
    return (((index[:, None] >> bit) & 1) << (31 - bit)).sum(1, dtype=jnp.uint32)


def scramble(counter: UInt32[Array, "..."], seed: UInt32[Array, " 2"]) -> UInt32[Array, "..."]:
    """Random shifts from a counter, where storing them or compiling a key split would cost."""
    for word in (seed[0], seed[1]):
        counter = counter + word
        counter = (counter ^ (counter >> 16)) * np.uint32(0x85EBCA6B)
        counter = (counter ^ (counter >> 13)) * np.uint32(0xC2B2AE35)
    return counter ^ (counter >> 16)


def _turns(index: Array, coordinates: int, mixed: bool) -> UInt32[Array, "coordinates points"]:
    generator = np.roll(_GENERATOR[:coordinates], 0 if mixed else 1)
    return _reverse_bits(index.astype(jnp.uint32)) * generator[:, None]


def skip(shifts: UInt32[Array, "coordinates rows"], points: Array, mixed: bool) -> Array:
    """Shifts that start each row after its first `points`, a multiple of the 2^m that it takes."""
    return shifts + _turns(points, len(shifts), mixed)


def uniforms(
    block: Array,
    size: int,
    shifts: UInt32[Array, "coordinates rows"],
    dtype: DTypeLike,
    mixed: bool,
) -> tuple[Float[Array, "size rows"], Float[Array, "dim size rows"]]:
    """The `block`-th run of `size` points, strictly inside the unit cube even in float32.

    Returns the coordinate for log z, and the others. If the law is `mixed` that is the lattice's
    first and most even coordinate. It needs no tent map, since its weights vanish at both ends.
    """
    index = block.astype(jnp.uint32) * size + jnp.arange(size, dtype=jnp.uint32)
    turns = _turns(index, len(shifts), mixed)[:, :, None] + shifts[:, None]
    signed = turns[1:].view(jnp.int32)
    for_z, folded = (turns[0] >> 9).view(jnp.int32), (signed ^ (signed >> 31)) >> 8
    return (for_z.astype(dtype) + 0.5) * 2.0**-23, (folded.astype(dtype) + 0.5) * 2.0**-23
