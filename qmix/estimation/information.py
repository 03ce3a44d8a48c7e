"""The observed information, by differences of the score, and the standard errors that it gives."""

import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from qmix.data.merge import thin
from qmix.ecm.structure import Factor, to_hermitian
from qmix.estimation.boundary import weakest_axis
from qmix.estimation.chart import Point
from qmix.estimation.climb import Summit
from qmix.estimation.curvature import FLAT
from qmix.estimation.sample import Sample
from qmix.estimation.subspace import Subspace, Vectors
from qmix.estimation.sweep import BLOCK
from qmix.families.parameters import Values, with_values

_WORK = 6e7
"""The work for all differences together: about two seconds."""
_LEAST_ROWS = 512
_WEAK = 0.05
"""The share of an exact row's information below which a direction needs all rows."""
_MOST_WEAK = 12
_MOST_SUSPECTS = 24
_LARGEST_COVARIANCE = 2000


@dataclasses.dataclass
class Uncertainty:
    """Standard errors by parameter name, and the covariance of the estimates that `names` lists."""

    stderr: Values
    sandwich: Values
    names: list[str]
    covariance: Float[np.ndarray, "names names"] | None


def _score_slopes(sample: Sample, point: Point, directions: Vectors, central: bool) -> Vectors:
    """Minus the derivative of the score along each direction."""
    length = 0.01 if sample.dtype == np.float32 else 1e-4
    sides = (1, -1) if central else (1,)
    base = None if central else sample.read(point).score
    sizes = np.full(len(directions), length)

    def targets() -> Iterator[Any]:
        for k, direction in enumerate(directions):
            while None in (moved := [point.moved(side * sizes[k] * direction) for side in sides]):
                sizes[k] /= 4
            yield from moved

    scores = np.array([point.rebase(score, target) for target, score in sample.scores(targets())])
    scores = scores.reshape(len(directions), len(sides), point.chart.size)
    return ((scores[:, 1] if central else base) - scores[:, 0]) / (sizes[:, None] * len(sides))


def _steps_at(summit: Summit) -> Subspace:
    """All steps but those that the fit holds, and those along which it ended on a boundary."""
    point = summit.point
    axes = point.chart.shape_axes[summit.limits != 0]
    if summit.singular is not None and np.count_nonzero(summit.singular) > 1:
        axes = np.concatenate([axes, weakest_axis(point)[2][None]])
    return point.allowed_steps(axes)


def flat_directions(sample: Sample, summit: Summit) -> Vectors:
    """Whitened directions along which the likelihood does not change.

    No row's score points along such a direction. That also happens when there are few distinct
    rows, or under a structure that fits badly, so each suspect is confirmed by the curvature.
    """
    curvature, size = summit.curvature, summit.point.chart.size
    information, none = curvature.information, np.zeros((0, size))
    if information.ndim == 1 or summit.singular is not None:
        return none
    if not curvature.flat.any():
        allowed = curvature.space.restrict(information, sample.weight)
        try:
            np.linalg.cholesky(allowed - FLAT * np.eye(len(allowed)))
        except np.linalg.LinAlgError:
            pass
        else:
            return none
    values, vectors = curvature.space.eigen(information)
    count = max(int((values < FLAT).sum()), int(curvature.flat.sum()))
    if not count or (count > _MOST_SUSPECTS and sample.rows < 2 * size):
        return none
    suspects = vectors[:count]
    if sample.rows >= 10 * size and not sample.chart.setup.form:
        return suspects
    observed = _score_slopes(sample, summit.reading.point, suspects, central=True) @ suspects.T
    values, vectors = np.linalg.eigh((observed + observed.T) / 2)
    return vectors.T[values < 0.02 * math.sqrt(sample.weight)] @ suspects


def involved(point: Point, directions: Vectors) -> np.ndarray:
    """Marks the entries of the flat vector that move appreciably along whitened directions."""
    chart = point.chart
    if not len(directions):
        return np.zeros(chart.size, bool)
    reach = np.linalg.norm(point.to_whitened(np.eye(chart.size)), axis=1)
    share = np.linalg.norm(point.to_natural(directions), axis=0) / reach * ~chart.is_held
    share[: chart.dim] *= ~chart.setup.floating
    return share > 0.03 * share.max()


def _least_work(sample: Sample) -> float:
    return sample.work(1e-9)


def is_quick(sample: Sample) -> bool:
    """Whether the standard errors take a few seconds at most."""
    chart = sample.chart
    thinned = _LEAST_ROWS * 2 * BLOCK * chart.dim
    ordering = 1 + sample.options.reorder * chart.dim**2 / 200  # factoring each row's scatter
    return ordering * chart.free_count * min(_least_work(sample), thinned) <= 2 * _WORK


def _observed(sample: Sample, summit: Summit, values: np.ndarray, basis: Vectors) -> np.ndarray:
    """The observed information in a basis that runs from weak directions to strong ones.

    Each direction costs a pass. Weak ones, and those most mixed with the shape, are sensitive to
    what is left of the score. They take central differences over all rows, or for a very large
    sample the outer product of scores. The rest take fewer points and, if need be, fewer rows.
    """
    point, chart, error = summit.point, sample.chart, summit.integration_error
    sample = copy.copy(sample)
    floor = _WORK / 30 if len(point.shape) and values.min(initial=np.inf) < 30 else 5e5
    while sample.work() > max(_least_work(sample), floor) and error < 0.015:
        sample.level, error = sample.level / 2, 2 * error  # points beyond need
    if 2 * len(basis) * sample.work() <= _WORK / 2:
        observed = _score_slopes(sample, point, basis, central=True) @ basis.T
        return (observed + observed.T) / 2
    weak = min(int((values < _WEAK * sample.weight).sum()), _MOST_WEAK) if len(point.shape) else 0
    mixture = np.linalg.norm(basis[:, chart.at["shape"]], axis=1) + (np.arange(len(basis)) < weak)
    order = np.argsort(-mixture, kind="stable")
    basis, weak = basis[order], min(max(weak, 2 * bool(len(point.shape))), len(basis))
    observed = np.empty((len(basis), len(basis)))
    if weak and sample.rows > 100_000 and summit.curvature.information.ndim == 2:
        observed[:weak] = basis[:weak] @ summit.curvature.information @ basis.T
    else:
        observed[:weak] = _score_slopes(sample, point, basis[:weak], central=True) @ basis.T

    allowance = max(_WORK - 2 * weak * sample.work(), _WORK / 3) / max(len(basis) - weak, 1)
    rows = max(int(sample.rows * allowance / _least_work(sample)), _LEAST_ROWS)
    thinned = sample
    if rows < sample.rows:
        thinned = sample.stand_in(thin(chart.setup.data, rows), point)
    while thinned.work() > max(min(allowance, 1e6), _least_work(thinned)):
        thinned.level /= 2
    slopes = _score_slopes(thinned, point, basis[weak:], central=False)
    if thinned is not sample:
        slopes *= sample.weight / thinned.weight
        excess = thinned.read(point).score * sample.weight / thinned.weight - summit.reading.score
        slopes -= np.mean(values) / sample.weight * _sampling_slopes(point, excess, basis[weak:])
    observed[weak:] = slopes @ basis.T
    observed[weak:, :weak] = observed[:weak, weak:].T
    back = np.argsort(order)
    return (observed + observed.T)[np.ix_(back, back)] / 2


def _sampling_slopes(point: Point, excess: Vectors, directions: Vectors) -> Vectors:
    """What a subsample's own score adds to the slopes of exact rows: most of its sampling error."""
    chart, dim = point.chart, point.chart.dim
    scatter = chart.at["scatter"]
    steps = chart.symmetric(directions[:, scatter] * chart.root_two)
    half = (
        steps @ chart.symmetric(excess[scatter] * chart.root_two)
        + directions[:, :dim, None] * excess[:dim]
    )
    slopes = np.zeros_like(directions)
    slopes[:, :dim] = steps @ excess[:dim]
    slopes[:, scatter] = (half + half.swapaxes(1, 2))[:, chart.row, chart.column] / chart.root_two
    return slopes


def derived(family: Any, is_complex: bool) -> Values:
    values = {"correlation": family.correlation}
    return values | {"hermitian_scatter": to_hermitian(family.scatter)} if is_complex else values


def with_derived(point: Point) -> Values:
    values = point.reported()
    family = with_values(point.chart.setup.template.family, values)
    return values | derived(family, point.chart.setup.data.is_complex)


def reported_slopes(point: Point, direction: Vectors) -> Values:
    """The derivatives of `with_derived` along a whitened direction, or one for each point."""
    length = 1e-4 / max(float(np.linalg.norm(direction, axis=-1).max()), 1e-300)
    ahead, behind = (with_derived(point.after(side * length * direction)) for side in (1, -1))
    return {name: (ahead[name] - behind[name]) / (2 * length) for name in ahead}


def _unknown(summit: Summit, flat: Vectors) -> Values:
    """Marks the parameters that have no standard error."""
    point = summit.point
    chart, setup = point.chart, point.chart.setup
    marks = Point(chart, involved(point, flat).astype(float))
    unknown = {
        name: mask | (marks.values.get(name, 0) > 0) for name, mask in setup.undetermined.items()
    }
    lost = (marks.shape > 0) | (summit.limits != 0)
    for name in np.array(setup.shape_chart.free)[lost]:
        unknown[name] = np.ones((), bool)
        if setup.shape_chart.anchor:
            unknown[setup.shape_chart.anchor] = np.ones((), bool)
    unknown["correlation"] = unknown["scatter"] & ~np.eye(chart.dim, dtype=bool)
    if summit.singular is not None:
        columns = np.abs(summit.singular) > 0.05
        block = columns & columns[:, None]
        unknown["scatter"] = unknown["scatter"] | (block & ~setup.held["scatter"])
        unknown["correlation"] |= block & ~np.eye(chart.dim, dtype=bool)
    lost = unknown["scatter"]
    if setup.data.is_complex:
        unknown["hermitian_scatter"] = to_hermitian(lost.astype(float)).real > 0
    unknown["loadings"] = np.asarray(lost.any())
    if setup.structure == Factor(1) and point.structured and not setup.data.is_complex:
        # The only loading of a column with a held variance is then at its limit.
        at_limit = summit.resting[: chart.dim] & point.structured.held
        unknown["loadings"] = unknown["loadings"] | at_limit[:, None]
    return unknown


def measure(sample: Sample, summit: Summit, flat: Vectors, weight_scale: float) -> Uncertainty:
    """Standard errors at a summit, whose weights are `weight_scale` times the user's."""
    point, outer = summit.point, summit.curvature.information
    chart, setup = point.chart, point.chart.setup
    is_dense = outer.ndim == 2
    values, basis = _steps_at(summit).without(flat).eigen(outer)
    curvatures, rotation = np.linalg.eigh(_observed(sample, summit, values, basis))
    directions = rotation.T @ basis
    if is_dense:
        # Noise can outweigh a very weak curvature. The outer product of scores stands in there.
        curvatures = np.where(
            curvatures > 0, curvatures, ((directions @ outer) * directions).sum(1)
        )
    flat = np.concatenate([flat, directions[curvatures <= 0]])
    roots = directions[curvatures > 0] / np.sqrt(curvatures[curvatures > 0])[:, None]

    names = [name for name, is_held in zip(chart.labels(), chart.is_held) if not is_held]
    anchor = [setup.shape_chart.anchor] if setup.shape_chart.anchor else []
    unknown = _unknown(summit, flat)
    reported = with_derived(point)
    slopes = [reported_slopes(point, root) for root in roots]
    stacked = {
        name: np.array([slope[name] for slope in slopes]).reshape(len(roots), *np.shape(value))
        * math.sqrt(weight_scale)
        for name, value in reported.items()
    }
    del slopes
    filling = roots @ outer @ roots.T if is_dense else np.full((len(roots),) * 2, np.nan)

    def errors(variance: np.ndarray, name: str) -> np.ndarray:
        error = np.sqrt(np.maximum(variance, 0))
        if name == "correlation":
            np.fill_diagonal(error, 0)
        return np.where(unknown[name], np.nan, np.where(setup.held.get(name, False), 0, error))

    def entries(values: Values) -> np.ndarray:
        shape = np.array([values[name] for name in setup.shape_chart.free])
        listed = chart.flatten(values, shape)
        return np.append(listed[~chart.is_held], [values[name] for name in anchor])

    covariance = None
    if chart.size <= _LARGEST_COVARIANCE:
        rows = [entries({name: s[k] for name, s in stacked.items()}) for k in range(len(roots))]
        root = np.array(rows).reshape(len(roots), len(names) + len(anchor))
        lost = entries(unknown).astype(bool)
        covariance = np.where(lost | lost[:, None], np.nan, root.T @ root)
    return Uncertainty(
        {name: errors((abs(s) ** 2).sum(0), name) for name, s in stacked.items()},
        {
            name: errors((s.conj() * np.tensordot(filling, s, 1)).real.sum(0), name)
            for name, s in stacked.items()
        },
        names + anchor,
        covariance,
    )
