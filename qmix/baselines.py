"""The usual covariance estimators for quantized data, and the dithered quantizers that they need.

All but `pairwise` assume a zero mean, take arrays of shape (rows, dim), and work under `jit` and
`vmap`. Signs may be -1 and 1, or codes 0 and 1. None of the estimates need be positive definite.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from qmix.data.boxes import Boxes
from qmix.data.checks import refuse_entries
from qmix.special.arrays import is_traced
from qmix.special.sums import full_precision

Table = Float[Array, "rows dim"]
Square = Float[Array, "dim dim"]


def _table(values: ArrayLike) -> Array:
    table = jnp.asarray(values)
    if table.ndim != 2 or not table.size:
        raise ValueError(f"Expected an array of shape (rows, dim), not {table.shape}.")
    if not is_traced(table):
        refuse_entries(~np.isfinite(table), "the value is missing or infinite. Use pairwise or fit")
    return table


def _signs(values: ArrayLike) -> Table:
    table = _table(values)
    if jnp.iscomplexobj(table):
        return lax.complex(_signs(table.real), _signs(table.imag))
    if not is_traced(table):
        refuse_entries(~np.isin(table, (-1, 0, 1)), "a sign must be -1 or 1, or a code 0 or 1")
    return jnp.where(table > 0, 1.0, -1.0)


def _moments(left: Table, right: Table) -> Square:
    """The symmetric part of mean(left right')."""
    # In blocks, since one long float32 sum of like terms drifts.
    block = min(len(left), 4096)
    padding = ((0, -len(left) % block), (0, 0))
    a, b = (jnp.pad(side, padding).reshape(-1, block, side.shape[1]) for side in (left, right))
    with full_precision():
        product = (a.mT @ b.conj()).sum(0) / len(left)
    return (product + product.T.conj()) / 2


def arcsine(signs: ArrayLike) -> Square:
    """The correlation from signs at threshold 0 (Van Vleck and Middleton 1966). May be complex."""
    y = _signs(signs)
    if not jnp.iscomplexobj(y):
        return jnp.sin(jnp.pi / 2 * _moments(y, y))
    angle = jnp.pi / 4 * _moments(y, y)
    return lax.complex(jnp.sin(angle.real), jnp.sin(angle.imag))


def _sign_covariance(a: Float[Array, " dim"], terms: int | None) -> Callable[[Square], Square]:
    """Cov(y_i, y_j) as a function of the correlation, for signs at standardised thresholds `a`."""
    squares, products = a**2 + a[:, None] ** 2, a * a[:, None]

    def in_full(rho: Square) -> Square:
        # The integral of the bivariate density over the correlation, in the angle arcsin(rho).
        nodes, weights = np.polynomial.legendre.leggauss(32)
        angle = jnp.arcsin(rho) * (1 + nodes[:, None, None].astype(a.dtype)) / 2
        density = jnp.exp((products * jnp.sin(angle) - squares / 2) / jnp.cos(angle) ** 2)
        return jnp.arcsin(rho) / jnp.pi * (weights[:, None, None].astype(a.dtype) * density).sum(0)

    def cut_short(rho: Square) -> Square:
        previous, current, total = jnp.zeros_like(a), jnp.ones_like(a), jnp.zeros_like(rho)
        for k in range(1, (terms or 0) + 1):  # current is He_{k-1} / sqrt((k-1)!)
            total += rho**k * current * current[:, None] / k
            previous, current = current, (a * current - (k - 1) ** 0.5 * previous) / k**0.5
        return 2 / jnp.pi * jnp.exp(-squares / 2) * total

    return in_full if terms is None else cut_short


def hermite(signs: ArrayLike, *, terms: int | None = None) -> Square:
    """The correlation from signs at any fixed thresholds (Liu and Lin 2021; Liu and Chou 2025).

    `terms` cuts the Hermite series short. By default the law is solved in full.
    """
    if terms is not None and terms < 1:
        raise ValueError(f"terms must be at least 1, not {terms}.")
    y = _signs(signs)
    mean = y.mean(0)
    if jnp.iscomplexobj(y):
        raise ValueError("The Hermite law is for real signs. Give the parts as separate columns.")
    if not is_traced(y) and (constant := np.flatnonzero(np.abs(mean) == 1)).size:
        raise ValueError(f"Column {constant[0]} has one sign in every row.")
    law, observed = _sign_covariance(ndtri((1 - mean) / 2), terms), _moments(y - mean, y - mean)

    def bisect(step: Array, rho: Square) -> Square:
        return rho + jnp.sign(observed - law(rho)) * 0.5**step

    rho = lax.fori_loop(1, jnp.finfo(y.dtype).nmant, bisect, jnp.zeros_like(observed))
    return jnp.where(jnp.eye(len(rho), dtype=bool), 1, rho)


def fixed_threshold(signs: ArrayLike, threshold: ArrayLike, *, terms: int | None = None) -> Square:
    """The covariance from signs of x - threshold, which is not 0 (Liu and Lin 2021)."""
    if not is_traced(threshold) and not np.all(threshold):
        raise ValueError("A threshold of 0 tells no variance. Use arcsine for the correlation.")
    deviation = jnp.abs(jnp.asarray(threshold) / ndtri((1 - _signs(signs).mean(0)) / 2))
    return hermite(signs, terms=terms) * deviation * deviation[:, None]


class Dithered(NamedTuple):
    """Signs of x - thresholds. `Quantizer.sign(thresholds).boxes(signs > 0)` are their boxes."""

    signs: Table
    thresholds: Table


def _dithered(x: Table, thresholds: Table) -> Dithered:
    return Dithered(jnp.where(x >= thresholds, 1.0, -1.0), thresholds)


def quantize_gaussian_dither(
    key: PRNGKeyArray, x: ArrayLike, mean: ArrayLike, deviation: ArrayLike
) -> Dithered:
    """One sign an entry, at a threshold drawn from N(mean, deviation^2)."""
    table = _table(x)
    return _dithered(
        table, jnp.asarray(mean) + jnp.asarray(deviation) * jax.random.normal(key, table.shape)
    )


def gaussian_dither(signs: ArrayLike, mean: ArrayLike, deviation: ArrayLike) -> Square:
    """The covariance from `quantize_gaussian_dither`, whose mean is not 0 (Eamaz et al. 2022)."""
    total = fixed_threshold(signs, mean)
    return total - jnp.eye(len(total)) * jnp.asarray(deviation) ** 2


class SignPairs(NamedTuple):
    """Two signs an entry, at independent thresholds drawn from (-reach, reach) in each row."""

    first: Dithered
    second: Dithered
    reach: Float[Array, "rows 1"]

    def boxes(self) -> Boxes:
        """All that the signs and their thresholds say, for `fit`."""
        signs, thresholds = (jnp.stack(pair) for pair in zip(self.first, self.second))
        lower = jnp.where(signs > 0, thresholds, -jnp.inf).max(0)
        return Boxes(lower, jnp.where(signs > 0, jnp.inf, thresholds).min(0))


def quantize_uniform_dither(key: PRNGKeyArray, x: ArrayLike, reach: ArrayLike) -> SignPairs:
    """`reach` should exceed nearly every |x|. It may differ by row, with shape (rows, 1)."""
    table = _table(x)
    reach = jnp.broadcast_to(reach, (len(table), 1))
    first, second = reach * jax.random.uniform(key, (2, *table.shape), minval=-1, maxval=1)
    return SignPairs(_dithered(table, first), _dithered(table, second), reach)


def quantize_adaptive_dither(key: PRNGKeyArray, x: ArrayLike) -> SignPairs:
    """Row k reaches sqrt(log(k + 1)) times the mean largest |x| of the rows before it."""
    largest = jnp.abs(_table(x)).max(1)
    before = jnp.arange(len(largest))
    mean = (jnp.cumsum(largest) - largest) / jnp.maximum(before, 1)
    return quantize_uniform_dither(key, x, (jnp.sqrt(jnp.log1p(before)) * mean)[:, None])


def uniform_dither(pairs: SignPairs) -> Square:
    """The covariance from `quantize_uniform_dither` (Dirksen, Maly and Rauhut 2022)."""
    return _moments(pairs.reach**2 * _signs(pairs.first.signs), _signs(pairs.second.signs))


def adaptive_dither(pairs: SignPairs) -> Square:
    """The covariance from `quantize_adaptive_dither` (Dirksen and Maly 2024)."""
    return uniform_dither(pairs)


class Levels(NamedTuple):
    """The centres of cells of width `step` that hold x + dither."""

    values: Table
    dither: Table
    step: Float[Array, " dim"]

    def boxes(self) -> Boxes:
        """All that the levels and their dither say, for `fit`."""
        return Boxes.rounded(self.values - self.dither, self.step)


def quantize_multi_bit(key: PRNGKeyArray, x: ArrayLike, step: ArrayLike) -> Levels:
    """Rounding to odd multiples of step / 2, after a triangular dither."""
    table = _table(x)
    step = jnp.broadcast_to(step, table.shape[1:])
    dither = step * (jax.random.uniform(key, (2, *table.shape)).sum(0) - 1)
    return Levels(step * (jnp.floor((table + dither) / step) + 0.5), dither, step)


def quantize_parameter_free(key: PRNGKeyArray, x: ArrayLike) -> Levels:
    """Four levels: each column's step is its largest |x|."""
    return quantize_multi_bit(key, x, jnp.abs(_table(x)).max(0))


def multi_bit(levels: Levels) -> Square:
    """The covariance from `quantize_multi_bit` (Chen and Ng 2025)."""
    return _moments(levels.values, levels.values) - jnp.diag(levels.step**2 / 4)


def parameter_free(levels: Levels) -> Square:
    """The covariance from `quantize_parameter_free` (Chen and Ng 2025)."""
    return multi_bit(levels)


def pairwise(data: Boxes, *, loc: Any = None) -> Any:
    """Gaussian maximum likelihood for each column alone, and then for each pair's correlation.

    For ordinal data this is the polychoric correlation (Olsson 1979). The pairs are fitted as one
    batch. It takes any boxes, and does not work under `jit`.

    Args:
        data: `Boxes` or `Ordinal`.
        loc: A known mean. By default it is estimated.

    Returns:
        `Pairwise`, with `loc`, `covariance`, `correlation` and `thresholds`.
    """
    from qmix.estimation.pairwise import fit_pairs

    return fit_pairs(data, loc)
