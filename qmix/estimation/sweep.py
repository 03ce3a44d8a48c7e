"""The two compiled programs of `fit`: planning a batch of rows, and scoring it.

Their shapes depend on neither the number of rows nor the number of points, and one program serves
all five mixture families. So raising the points, or fitting other data, compiles nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from qmix.data.boxes import Boxes, Kind
from qmix.data.stream import Codes
from qmix.ecm.expectation import threshold_scores
from qmix.families.mixing import InverseGammaTilt
from qmix.integrate.cubature import Effort
from qmix.integrate.lattice import scramble, skip
from qmix.integrate.law import RowScores
from qmix.integrate.plan import RowPlan, plan_rows
from qmix.integrate.rows import row_scores
from qmix.integrate.standard import Standard, to_cells
from qmix.special.arrays import Numbers
from qmix.special.sums import combine, full_precision

LANES = 128
"""Rows in a chunk. A heavy row may take several lanes, which share out its points."""
CHUNKS = 16
"""Chunks in a batch."""
BLOCK = 8
"""Points in a block of walks."""


class Options(NamedTuple):
    reorder: bool
    dense: bool
    """Whether the information is a full matrix, or only its diagonal."""
    is_student: bool = False
    """Whether exact rows may take the t law's closed form, which needs float64."""

    def for_scores(self, kind: Kind) -> "Options":
        """Without what the scores of such rows do not use, so that fewer programs compile."""
        return Options(False, self.dense, self.is_student and kind != "cells")


class Batch(NamedTuple):
    """Chunks of rows in one precision, relative to an `Origin`, and how to integrate them.

    Attributes:
        blocks: Of points. Only the leading chunks, whose count is not 0, are visited.
        ranks: Each lane's place among the lanes of its row. Only the first has a weight.
    """

    rows: Boxes | Codes
    blocks: Int[Numbers, " chunks"]
    ranks: Int[Numbers, "chunks lanes"] | None = None
    plan: RowPlan | None = None
    seed: UInt32[Numbers, " 2"] | None = None

    def chunk(self, index: Array) -> Boxes:
        rows = self.rows
        if isinstance(rows, Codes):
            return Codes(rows.index[index], rows.weights[index], rows.table).boxes()
        return _chunk(rows, index)


class Request(NamedTuple):
    """A model, and what takes a row's scores there to the chart's coordinates."""

    standard: Standard
    shape: Float[Numbers, "leaves shapes"]
    thresholds: Float[Numbers, "thresholds thresholds"]
    with_information: Numbers


class Sums(NamedTuple):
    """Weighted sums over rows, kept apart by lane so that their scatter can be measured.

    Each row is integrated twice, with independent shifts. The estimate pools the two and removes
    the leading bias of the logarithm, by the jackknife. Half their difference is its noise. The
    first entry of each is for the log-likelihood, and the rest are for its scores.
    """

    log_likelihood: Float[Array, " lanes"]
    estimate: Float[Array, "entries lanes"]
    noise: Float[Array, "entries lanes"]
    bias: Float[Array, "entries lanes"]
    information: Float[Array, "..."]
    """The sum of products of the two scores, which the noise does not inflate."""


def _chunk(batch: Any, index: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], batch)


def _over_chunks(count: Array, visit: Callable[[Array], Any], merge: Callable, lead: tuple) -> Any:
    visit = jax.jit(visit)  # traced once, for its shapes and for the loop
    zeros = jax.tree.map(lambda s: jnp.zeros(lead + s.shape, s.dtype), visit.eval_shape(count))

    def step(index: Array, state: Any) -> Any:
        return jax.tree.map(functools.partial(merge, index), state, visit(index))

    return lax.fori_loop(jnp.zeros_like(count), count, step, zeros)


def plan_batch(standard: Standard, batch: Batch, options: Options) -> RowPlan:
    def visit(index: Array) -> RowPlan:
        cells = to_cells(standard, batch.chunk(index), standard.scale.dtype)[0]
        return plan_rows(standard.law, cells, None, reorder=options.reorder)

    count, chunks = (batch.blocks > 0).sum(dtype=jnp.int32), batch.blocks.shape
    return _over_chunks(count, visit, lambda index, old, new: old.at[index].set(new), chunks)


def _flatten(
    scores: RowScores, design: Array, level: Array, request: Request, cuts: tuple
) -> Float[Array, "entries rows"]:
    dim, rows = scores.loc.shape
    i, j = np.tril_indices(dim)
    factor = np.where(i == j, math.sqrt(2), 2).astype(scores.loc.dtype)[:, None]
    parts = [scores.log_mass[None], (design[:, None] * scores.loc).reshape(-1, rows)]
    parts += [scores.skew] if request.standard.law.skew is not None else []
    parts.append(scores.scatter.reshape(-1, rows)[i * dim + j] * factor)
    if len(scores.mixing):
        parts.append(combine(request.shape[:, :, None], scores.mixing[:, None]))
    if any(cuts):
        parts.append(request.thresholds @ threshold_scores(scores, level, cuts))
    return jnp.concatenate(parts)


def _pool(flat: Float[Array, "entries rows"], first: Int[Array, " lanes"]) -> Array:
    """Joins the lanes of each row into one integral, in both of its replicates."""
    same = first[:, None] == first
    flat = flat.reshape(len(flat), 2, LANES)
    top = jnp.where(same, flat[0][:, None], -jnp.inf).max(-1)
    mass, member = jnp.exp(flat[0] - top), same.astype(flat.dtype)
    total = mass @ member
    pooled = ((flat * mass) @ member / total).at[0].set(top + jnp.log(total / member.sum(0)))
    return pooled.reshape(len(flat), -1)


def score_batch(request: Request, batch: Batch, options: Options) -> Sums:
    standard, blocks = request.standard, batch.blocks
    law, dtype, dim = standard.law, standard.scale.dtype, len(standard.scale)
    if options.is_student:
        law = law._replace(mixing=InverseGammaTilt(law.mixing))  # pyright: ignore

    def visit(index: Array) -> Sums:
        chunk, (rank, row_plan) = batch.chunk(index), _chunk((batch.ranks, batch.plan), index)
        simulated = chunk.kind == "cells" and dim > 1
        first = jnp.arange(LANES) - rank
        cells, log_jacobian = to_cells(standard, chunk, dtype)
        if row_plan is None and chunk.kind == "cells":  # for one column it may be trivial
            row_plan = plan_rows(law, cells, None, reorder=False)
        design = jnp.ones((1, LANES), dtype)
        if chunk.covariates is not None:
            design = jnp.concatenate([design, chunk.covariates.T])
        inputs = (cells, row_plan, design, chunk.lower.T)
        if simulated:
            inputs = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf], -1), inputs)
        cells, row_plan, design, level = inputs
        if simulated:
            assert row_plan is not None and batch.seed is not None
            counter = (jnp.arange(2 * dim + 2)[:, None] * len(blocks) + index) * LANES + first
            shifts = scramble(counter.astype(jnp.uint32), batch.seed).reshape(dim + 1, -1)
            taken = jnp.tile(rank, 2) * blocks[index] * BLOCK
            shifts = skip(shifts, taken, law.mixing.quadrature_nodes > 1)
            row_plan = row_plan._replace(shifts=shifts)
        scores = row_scores(law, cells, row_plan, Effort(BLOCK, blocks[index]), chunk.kind)
        flat = _flatten(scores, design, level, request, chunk.cuts)

        if simulated:
            flat = lax.cond(rank.any(), _pool, lambda flat, _: flat, flat, first)

        weight = chunk.weights
        a, b = flat[:, :LANES], flat[:, -LANES:]
        gap = (b[0] - a[0]) / 2
        log_cosh = jnp.log1p(2 * jnp.sinh(jnp.minimum(jnp.abs(gap), 30) / 2) ** 2)
        noise = weight * (b - a) / 2
        bias = (jnp.tanh(gap) * noise).at[0].set(weight * log_cosh)

        def products() -> Array:
            # Fused into the product, the slicing would make it five times slower.
            left, right = lax.optimization_barrier((flat[1:, :LANES] * weight, flat[1:, -LANES:]))
            return left @ right.T if options.dense else (left * right).sum(1)

        shape = (len(a) - 1,) * (1 + options.dense)
        return Sums(
            weight * ((a[0] + b[0]) / 2 + 2 * log_cosh + log_jacobian),
            weight * (a + b) / 2 + 2 * bias,
            noise,
            bias,
            lax.cond(
                request.with_information,
                products,
                lambda: jnp.zeros(shape, dtype),
            ),
        )

    with full_precision():
        return _over_chunks(
            (blocks > 0).sum(dtype=jnp.int32), visit, lambda _, old, new: old + new, ()
        )
