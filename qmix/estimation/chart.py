"""Coordinates for the climb.

A point is a flat vector: loc, coef, skew, the scatter's lower triangle, the shape's coordinates,
and the thresholds. Steps and scores are whitened at the current point, so that one exact row
carries about unit information in every direction, whatever the units and correlations.
A point may also be a stack of points, one for each problem of a batch.
"""

import functools
import math

import jax
import numpy as np
from jaxtyping import Float
from scipy import linalg

from qmix.ecm.constraints import pin_scales, rescale_mixing
from qmix.ecm.shapes import ShapeChart
from qmix.ecm.structure import FactorForm, Structured
from qmix.estimation.setup import Setup
from qmix.estimation.start import level_shares, marginal_thresholds, mixing_center
from qmix.estimation.subspace import Subspace, Tangent, Vectors
from qmix.families.base import AbstractFamily
from qmix.families.parameters import Values, with_values
from qmix.integrate.standard import Standard, make_standard, threshold_places
from qmix.special.arrays import Numbers

Matrix = Float[np.ndarray, "_ _"]

_LEAST_SHRINKAGE = 0.15
"""The least share of its variance that any direction keeps in one step."""


def _shape_of(chart: ShapeChart, coordinates: Numbers, family: AbstractFamily) -> tuple:
    jacobian, (values, mixing) = chart.linearize(coordinates, family, 0.0)
    return jacobian, values, mixing, mixing.moment(1) if chart.anchor else 1.0


# It is tiny, so optimising it would take longer than all its runs.
_shape_at = jax.jit(
    _shape_of, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0}
)


@functools.partial(jax.jit, static_argnums=0)
def _shapes_at(chart: ShapeChart, coordinates: Numbers, family: AbstractFamily) -> tuple:
    return jax.vmap(lambda one: _shape_of(chart, one, family))(coordinates)


def _stacked_shapes(chart: ShapeChart, coordinates: np.ndarray, family: AbstractFamily) -> tuple:
    """A fixed number at a time, so that it compiles once."""
    count = len(coordinates)
    slabs = np.minimum(np.arange(count + -count % 64), count - 1).reshape(-1, 64)
    parts = jax.device_get([_shapes_at(chart, coordinates[slab], family) for slab in slabs])
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *parts)


def _design_root(setup: Setup) -> Matrix:
    """R such that R [1, covariates] has unit second moments."""
    covariates, weights = setup.data.covariates, setup.data.weights
    if covariates is None or not len(covariates):
        return np.eye(1 + len(setup.held.get("coef", ())))
    weights = weights / weights.sum()
    center = weights @ covariates
    size = np.sqrt(weights @ (covariates - center) ** 2)
    size = np.where(size > 1e-13 * np.abs(center), size, np.maximum(np.abs(center), 1))
    design = (covariates - center) / size
    # Covariates whose coefficients are held may be collinear.
    gram = (design.T * weights) @ design + np.diag(setup.held["coef"].all(1) + 1e-15)
    if setup.held["loc"].all():
        gram += 1e-6 * np.eye(len(gram))
    root = linalg.inv(linalg.cholesky(gram, lower=True)) / size
    return np.block([[1, np.zeros(len(root))], [-root @ center[:, None], root]])


def _threshold_root(setup: Setup) -> Matrix:
    """Whitens each column's thresholds by the information in that column alone."""
    data = setup.data
    if not any(data.cuts):
        return np.zeros((0, 0))
    density = np.exp(-(marginal_thresholds(data) ** 2) / 2) / math.sqrt(2 * math.pi)
    columns, blocks = threshold_places(data.cuts)[0], []
    for j in np.unique(columns):
        slopes = np.diff(np.pad(np.diag(density[columns == j]), ((1, 1), (0, 0))), axis=0)
        information = slopes.T / level_shares(data, j) @ slopes
        blocks.append(linalg.inv(linalg.cholesky(information, lower=True)))
    return np.asarray(linalg.block_diag(*blocks))


class Chart:
    """The layout of the flat vector, and what stays the same during a fit."""

    def __init__(self, setup: Setup):
        self.setup = setup
        self.dim = dim = setup.data.dim
        held = setup.held
        self.row, self.column = np.tril_indices(dim)
        self.root_two = np.where(self.row == self.column, math.sqrt(2), 1)
        sizes = {name: held[name].size if name in held else 0 for name in ("loc", "coef", "skew")}
        sizes |= {"scatter": len(self.row), "shape": len(setup.shape_chart.free)}
        sizes["thresholds"] = sum(setup.data.cuts)
        ends = np.cumsum(list(sizes.values()))
        self.at = {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends)}
        self.size = int(ends[-1])
        self.shape_axes = np.eye(sizes["shape"], self.size, self.at["shape"].start)
        self.linear = slice(0, self.at["skew"].stop)
        self.design_root = _design_root(setup)
        self.linear_root = np.eye(self.linear.stop // dim)
        self.linear_root[: len(self.design_root), : len(self.design_root)] = self.design_root
        self.threshold_root = _threshold_root(setup)

        # A form keeps its own held variances.
        by_form = {"scatter": np.zeros_like(held["scatter"])} if setup.form else {}
        mask = self.flatten(held | by_form, np.zeros(sizes["shape"])).astype(bool)
        index = np.concatenate([np.flatnonzero(setup.floating), np.flatnonzero(mask)])
        self.constraints = np.zeros((len(index), self.size))
        self.constraints[np.arange(len(index)), index] = 1
        # An ordinal column's location is held at the mean covariates, and moved to 0 at the end.
        if setup.data.covariates is not None and setup.data.rows:
            center = np.average(setup.data.covariates, 0, setup.data.weights)
            for k, j in enumerate(np.flatnonzero(setup.floating)):
                self.constraints[k, dim + j : self.at["coef"].stop : dim] = center
        self.is_held = self.flatten(held, np.zeros(sizes["shape"])).astype(bool)
        self.free_count = self.size - len(index)
        if setup.form:
            self.free_count += setup.form.count_given(np.diagonal(held["scatter"])) - len(self.row)
        self.threshold_columns = threshold_places(setup.data.cuts)[0]

    def flatten(self, values: Values, shape: np.ndarray) -> Vectors:
        lead = shape.shape[:-1]
        linear = [values[n].reshape(*lead, -1) for n in ("loc", "coef", "skew") if n in values]
        triangle = values["scatter"][..., self.row, self.column]
        thresholds = values.get("thresholds", np.zeros((*lead, 0)))
        return np.concatenate([*linear, triangle, shape, thresholds], -1)

    def symmetric(self, triangle: Vectors) -> np.ndarray:
        matrix = np.empty((*triangle.shape[:-1], self.dim, self.dim))
        matrix[..., self.row, self.column] = matrix[..., self.column, self.row] = triangle
        return matrix

    def point(self, values: Values) -> "Point":
        setup = self.setup
        chart = setup.shape_chart
        with np.errstate(divide="ignore"):
            shape = np.clip(chart.encode(values), *chart.box)
        shape = np.broadcast_to(shape, (*values["loc"].shape[:-1], len(chart.free)))
        if chart.anchor:
            shapes = {name: np.ravel(values[name])[0] for name in chart.shapes}  # alike in a stack
            center = float(mixing_center(with_values(setup.template.family, shapes)))
            values = rescale_mixing(values, chart.shapes, math.exp(-center))
            values = pin_scales(values, setup.pinned, self.pivot(values), setup.data.cuts)
        structured = None
        if setup.form:
            variances = np.diagonal(setup.held["scatter"])
            structured = Structured.near(setup.form, values["scatter"], variances)
            values = values | {"scatter": structured.scatter}
        return Point(self, self.flatten(values, shape), structured)

    def pivot(self, values: Values) -> np.ndarray:
        return np.where(self.setup.floating, values["loc"], self.setup.pivot)

    def labels(self) -> list[str]:
        """A name for each entry of the flat vector."""
        data, held = self.setup.data, self.setup.held
        names = data.names or range(self.dim)
        covariates = data.covariate_names or range(len(held.get("coef", ())))
        return [
            *(f"loc[{name}]" for name in names),
            *(f"coef[{covariate}, {name}]" for covariate in covariates for name in names),
            *(f"skew[{name}]" for name in names if "skew" in held),
            *(f"scatter[{names[j]}, {names[i]}]" for i, j in zip(self.row, self.column)),
            *self.setup.shape_chart.free,
            *(f"thresholds[{names[j]}][{k}]" for j, k in zip(*threshold_places(data.cuts))),
        ]


class Point:
    """Parameter values, and the whitened frame at them."""

    def __init__(self, chart: Chart, vector: Vectors, structured: Structured | None = None):
        self.chart, self.vector, self.structured = chart, vector, structured
        self.shape = vector[..., chart.at["shape"]]
        self.values = {
            name: vector[..., chart.at[name]].reshape(vector.shape[:-1] + mask.shape)
            for name, mask in chart.setup.held.items()
            if name in ("loc", "coef", "skew", "thresholds")
        }
        self.values["scatter"] = chart.symmetric(vector[..., chart.at["scatter"]])

    @functools.cached_property
    def _shape(self) -> tuple:
        setup = self.chart.setup
        if not setup.shape_chart.shapes:
            return np.zeros((*self.shape.shape[:-1], 0, 0)), {}, setup.template.family.mixing(), 1.0
        find = _shape_at if self.shape.ndim == 1 else _stacked_shapes
        return jax.tree.map(np.asarray, find(setup.shape_chart, self.shape, setup.template.family))

    @property
    def shape_jacobian(self) -> Matrix:
        return self._shape[0]

    @functools.cached_property
    def standard(self) -> Standard:
        return make_standard(self.values, self._shape[2])

    @functools.cached_property
    def root(self) -> Matrix:
        return self.standard.law.chol * self.standard.scale[..., None]

    @functools.cached_property
    def principal_axes(self) -> tuple[Matrix, np.ndarray, Matrix]:
        """The singular value decomposition of the correlation's Cholesky factor."""
        return np.linalg.svd(self.standard.law.chol)

    @functools.cached_property
    def threshold_root(self) -> Matrix:
        return self.chart.threshold_root * self.standard.scale[self.chart.threshold_columns]

    @functools.cached_property
    def tangent(self) -> Tangent | None:
        return self.structured and Tangent(self.structured, self.root)

    @property
    def resting(self) -> np.ndarray:
        """Marks the parameters of a structured scatter that stay at their floor."""
        return self.tangent.resting if self.tangent else np.zeros(0, bool)

    def _transform(
        self, vectors: Vectors, regressors: Matrix, columns: Matrix, dual: bool
    ) -> Vectors:
        """Multiplies the linear block by both matrices, and the scatter by `columns` twice."""
        chart, result = self.chart, vectors.copy()
        lead = vectors.shape[:-1]
        block = vectors[..., chart.linear].reshape(*lead, len(regressors), chart.dim)
        result[..., chart.linear] = (regressors @ block @ columns).reshape(*lead, chart.linear.stop)
        matrix = chart.symmetric(vectors[..., chart.at["scatter"]] * chart.root_two)
        triangle = (columns.mT @ matrix @ columns)[..., chart.row, chart.column]
        result[..., chart.at["scatter"]] = triangle / chart.root_two if dual else triangle
        return result

    def to_natural(self, steps: Vectors) -> Vectors:
        """Whitened steps as changes of the flat vector."""
        chart = self.chart
        moves = self._transform(steps, chart.linear_root.T, self.root.mT, dual=False)
        if len(chart.threshold_root):
            moves[..., chart.at["thresholds"]] = (
                steps[..., chart.at["thresholds"]] @ self.threshold_root
            )
        return moves

    def to_whitened(self, gradients: Vectors) -> Vectors:
        """Gradients in the flat vector as whitened scores: the transpose of `to_natural`."""
        chart, scaled = self.chart, gradients.copy()
        scaled[..., chart.at["scatter"]] *= chart.root_two
        scores = self._transform(scaled, chart.linear_root, self.root, dual=True)
        if len(chart.threshold_root):
            scores[..., chart.at["thresholds"]] = (
                scaled[..., chart.at["thresholds"]] @ self.threshold_root.T
            )
        return scores

    def rebase(self, score: Vectors, other: "Point") -> Vectors:
        """A score that was whitened at another point, whitened here."""
        chart = self.chart
        change = np.linalg.solve(other.root, self.root)
        rebased = self._transform(score, np.eye(len(chart.linear_root)), change, dual=True)
        growth = self.standard.scale / other.standard.scale
        rebased[..., chart.at["thresholds"]] *= growth[..., chart.threshold_columns]
        return rebased

    def is_safe(self, step: Vectors) -> np.ndarray:
        """Whether a whitened step keeps the scatter well away from a singular one."""
        is_finite = np.asarray(np.isfinite(step).all(-1))
        triangle = np.where(is_finite[..., None], step[..., self.chart.at["scatter"]], 0)
        change = self.chart.symmetric(triangle * self.chart.root_two)
        return is_finite & (np.linalg.eigvalsh(change)[..., 0] >= _LEAST_SHRINKAGE - 1)

    def after(self, step: Vectors) -> "Point":
        """The point after a whitened step, unchecked."""
        chart, structured = self.chart, None
        move = self.to_natural(step)
        if self.tangent:
            structured = self.tangent.moved(step[chart.at["scatter"]])
            change = structured.scatter - self.values["scatter"]
            move[chart.at["scatter"]] = change[chart.row, chart.column]
        return Point(chart, self.vector + np.where(chart.is_held, 0, move), structured)

    def within_limits(self) -> "Point":
        box = self.chart.setup.shape_chart.box
        self.shape[:] = np.clip(self.shape, *box)  # a view of the vector
        return self

    def moved(self, step: Vectors) -> "Point | None":
        """The point after a whitened step, or None if that nears the edge of the valid models."""
        if not self.is_safe(step):
            return None
        chart, target = self.chart, self.after(step).within_limits()
        if len(chart.threshold_columns):
            within = np.diff(chart.threshold_columns) == 0
            old, new = (np.diff(point.values["thresholds"])[within] for point in (self, target))
            if (new < 0.1 * old).any():
                return None
        return target

    def allowed_steps(self, ruled_out: Vectors) -> Subspace:
        """The whitened steps that change nothing held, and have no part in `ruled_out`."""
        chart, space = self.chart, Subspace(np.zeros((self.chart.size, 0)))
        if self.tangent:
            scatter = chart.at["scatter"]
            others = (np.eye(scatter.start), np.eye(chart.size - scatter.stop))
            basis = linalg.block_diag(others[0], self.tangent.basis, others[1])
            space = Subspace(np.asarray(basis), is_allowed=True)
        if len(chart.constraints):
            ruled_out = np.concatenate([self.to_whitened(chart.constraints), ruled_out])
        return space.without(ruled_out)

    def reported(self) -> Values:
        """The parameters under the conventions that users see."""
        setup = self.chart.setup
        values = self.values | self._shape[1]
        if setup.shape_chart.anchor:
            values = rescale_mixing(values, setup.shape_chart.shapes, 1 / self._shape[3])
            values = pin_scales(values, setup.pinned, self.chart.pivot(values), setup.data.cuts)
        origin = np.where(setup.floating, values["loc"], 0)
        values["loc"] = values["loc"] - origin
        if "thresholds" in values:
            values["thresholds"] = values["thresholds"] - origin[self.chart.threshold_columns]
        if self.structured and isinstance(form := self.structured.form, FactorForm):
            variances = np.diagonal(values["scatter"])[: form.size, None] * (1 + form.is_complex)
            standard = form.standard_loadings(self.structured.parameters)
            values["loadings"] = standard * np.sqrt(variances)
        return {name: np.asarray(value) for name, value in values.items()}
