"""`factorize`: checks the input, finds a start, and chooses the penalty."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import narwhals.stable.v2 as nw
import numpy as np

from qmix.data.checks import refuse_entries
from qmix.estimation.host import host_numerics
from qmix.estimation.outcome import Status
from qmix.estimation.progress import Progress
from qmix.models.options import check_count
from qmix.models.robust.climb import Climb
from qmix.models.robust.energies import energies, nodes_between
from qmix.models.robust.mixture import as_law
from qmix.models.robust.result import Factorization
from qmix.models.robust.search import Search
from qmix.models.robust.start import (
    singular_form,
    start_factors,
    start_mixture,
    typical_size,
    unevenness,
)
from qmix.models.robust.step import Problem, State
from qmix.models.sweep import Factors
from qmix.special.arrays import as_array

MAX_ENTRIES = 100_000_000
MAX_COVARIANCE_ENTRIES = 50_000_000
"""Of (rows + columns) rank^2."""
MAX_RATIO = 1e60
"""Of the largest entry to the median one."""

_PENALTIES = (0.001, 0.005, 0.02, 0.05, 0.15, 0.3)


def as_matrix(matrix: Any) -> np.ndarray:
    """float64, with NaN for a frame's nulls and for masked entries."""
    if isinstance(
        frame := nw.from_native(matrix, eager_only=True, pass_through=True), nw.DataFrame
    ):
        if others := [name for name, dtype in frame.schema.items() if not dtype.is_numeric()]:
            raise ValueError(
                f"The matrix must hold real numbers, but column {others[0]!r} does not."
            )
        matrix = frame.select(nw.all().cast(nw.Float64)).to_numpy()
    try:
        return np.ascontiguousarray(as_array(matrix), float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The matrix must hold real numbers, or NaN: {error}") from None


def _checked_matrix(matrix: Any, rank: int) -> np.ndarray:
    if hasattr(matrix, "toarray"):
        raise ValueError(
            "Give a dense matrix, with NaN for missing: a sparse one's zeros are unclear."
        )
    if len(shape := np.shape(matrix)) != 2 or 0 in shape:
        raise ValueError(f"The matrix must have rows and columns, but its shape is {shape}.")
    if rank > min(shape):
        raise ValueError(f"The rank is {rank}, but a matrix of shape {shape} allows {min(shape)}.")
    if math.prod(shape) > MAX_ENTRIES or sum(shape) * rank**2 > MAX_COVARIANCE_ENTRIES:
        raise ValueError(
            f"The limits are {MAX_ENTRIES:,} entries, and {MAX_COVARIANCE_ENTRIES:,} for "
            f"(rows + columns) * rank^2. The shape is {shape} and the rank {rank}."
        )
    array = as_matrix(matrix)
    refuse_entries(np.isinf(array), "the value is infinite. Use NaN for a missing entry")
    return array


def _checked_shapes(shapes: Any) -> np.ndarray:
    array = np.atleast_1d(np.asarray(shapes, float))
    if array.ndim != 1 or not len(array) or not ((array > 0) & (array <= 2)).all():
        raise ValueError(f"The shapes must be numbers above 0 and at most 2, not {shapes}.")
    return array


def _checked_penalties(penalty: Any, count: int) -> list[float]:
    if penalty is None or (isinstance(penalty, str) and penalty == "bic"):
        # The least lets a single wild entry keep a component to itself.
        return sorted({min(0.25 / count, _PENALTIES[0]), *_PENALTIES})
    array = np.unique(np.nan if isinstance(penalty, str) else np.asarray(penalty, float))
    if not len(array) or not ((array >= 0) & (array < np.inf)).all():
        raise ValueError(f'The penalty must be "bic" or numbers, not negative, but is {penalty!r}.')
    return array.tolist()


def _posed(
    values: np.ndarray,
    is_seen: np.ndarray,
    rank: int,
    shapes: np.ndarray,
    ridge: float,
    corrected: bool,
) -> tuple[Problem, State]:
    left, right, finest = start_factors(values, is_seen, rank)
    # Without the correction, only the floor keeps a component from collapsing on a few entries.
    floor = (finest * (1e-5 if corrected else 1e-3)) ** 2
    ridge /= unevenness(values, is_seen)
    nodes = nodes_between(floor, (16 * np.abs(values).max()) ** 2 + 1e4 / ridge)
    rounds = np.int32(np.clip(values.size // 2000, 1, 200))
    problem = Problem(
        values, is_seen, shapes, np.float64(ridge), np.float64(floor), nodes, 0, rounds
    )
    means: Any = left, right
    energy = energies(values, *map(Factors, means))[is_seen] + floor
    spreads: Any = [np.zeros((*mean.shape, rank)) if corrected else None for mean in means]
    sides = list(map(Factors, means, spreads))
    mixture = start_mixture(energy, shapes)
    return jax.device_put(problem), State(sides[0], sides[1], mixture, np.zeros(()))


def _judge(is_seen: np.ndarray, rank: int, run: Climb) -> tuple[Status, list[str]]:
    faults, notes = [], []
    if (free := rank * (sum(is_seen.shape) - rank)) >= is_seen.sum():
        faults.append(
            f"Rank {rank} has {free:,} parameters for {is_seen.sum():,} entries, so signal and "
            "noise cannot be told apart. Lower the rank."
        )
    for name, counts in (("row", is_seen.sum(1)), ("column", is_seen.sum(0))):
        for found, lines, problem in (
            (faults, counts == 0, "nothing is observed, so the fit is 0"),
            (notes, (counts > 0) & (counts < rank), "there are fewer entries than the rank"),
        ):
            if lines.any():
                more = f" (and in {lines.sum() - 1} more)" * int(lines.sum() > 1)
                found.append(f"In {name} {lines.argmax()}{more} {problem}.")
    unfinished = [] if run.converged else [f"The objective still rose after {run.steps} steps."]
    status = "not_identified" if faults else "max_steps" if unfinished else "converged"
    return status, faults + unfinished + notes


def factorize(
    matrix: Any,
    rank: int,
    *,
    shapes: float | Sequence[float] = (2, 1.5, 1, 0.5, 0.2, 2),
    penalty: float | Sequence[float] | Literal["bic"] | None = "bic",
    corrected: bool = True,
    ridge: float = 1.0,
    tolerance: float = 1e-6,
    max_steps: int = 3000,
    progress: bool | None = None,
) -> Factorization:
    """Finds a low-rank matrix under gaps, outliers and noise of unknown form.

    The noise is a mixture of exponential-power laws, whose unneeded components are deleted.

    Args:
        matrix: Real numbers, with NaN for missing.
        rank: The number of factors.
        shapes: The exponent p of each candidate component, in (0, 2]. `2` alone is least squares,
            `1` least absolute deviations, and `(2, 2, 2)` a mixture of Gaussians.
        penalty: A component is deleted when its share of the entries falls to twice this. Of
            several, the one with the largest modified BIC is kept. "bic" tries up to seven.
        corrected: Whether to allow for the factors' uncertainty. Without that, overfitted entries
            pass for a sharp component of the noise.
        ridge: The precision of the factors' normal prior, for a matrix of median size 1.
        tolerance: Stop when the objective gains less than this for each observed entry.
        max_steps: The most sweeps at each penalty.
        progress: Whether to show a bar. By default it shows on a terminal, after two seconds.
    """
    rank, max_steps = check_count("rank", rank), check_count("max_steps", max_steps, 2**31 - 1)
    if not (0 < ridge < math.inf and 0 <= tolerance < math.inf):
        raise ValueError("The ridge must be positive, the tolerance not negative, and both finite.")
    array, exponents = _checked_matrix(matrix, rank), _checked_shapes(shapes)
    is_seen = ~np.isnan(array)
    count, scale = int(is_seen.sum()), typical_size(array[is_seen])
    if not scale:
        raise ValueError("Every entry is zero or missing, so there is nothing to factorize.")
    refuse_entries(
        np.abs(array) / MAX_RATIO > scale, f"the value is over {MAX_RATIO:g} times the median"
    )
    penalties = _checked_penalties(penalty, count)
    values = np.where(is_seen, array / scale, 0)

    with host_numerics(1), contextlib.closing(Progress(progress, [], "objective")) as bar:
        problem, start = _posed(values, is_seen, rank, exponents, ridge, bool(corrected))
        search = Search(problem, count, float(tolerance), max_steps, bar)
        run, chosen = search.best(start, penalties)

    left, right = run.state.left, run.state.right
    u, sizes, v = singular_form(left.mean, right.mean)
    roots = np.sqrt(sizes) * math.sqrt(scale) * np.where(v.sum(0) < 0, -1, 1)
    deviations = scale * np.sqrt(energies(values, left, right) + float(problem.floor))
    status, notes = _judge(is_seen, rank, run)
    jacobian = count * math.log(scale)
    first = int(corrected and len(run.trace) > 1)  # the start has no covariances yet
    return Factorization(
        status=status,
        notes=notes,
        steps=search.steps,
        trace=run.trace[first:] - jacobian,
        component_trace=run.components[first:],
        left=u * roots,
        right=v * roots,
        noise=as_law(run.state.mixture, exponents, scale),
        deviations=np.where(is_seen, deviations, np.nan),
        penalty=chosen,
        bic_by_penalty={
            penalty: float(score - jacobian) for penalty, score in search.scores.items()
        },
    ).warned()
