"""One ECM step: the map whose fixed point is the maximum likelihood estimate."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Scalar

from qmix.data.boxes import Boxes
from qmix.ecm.constraints import (
    Fixed,
    Held,
    check_fits_form,
    free_origins,
    free_scales,
    mixing_scale_is_free,
    parse_fixed,
    pin_scales,
    rescale_mixing,
    scale_is_redundant,
)
from qmix.ecm.expectation import e_step
from qmix.ecm.maximization import normal_steps, slow_steps
from qmix.ecm.shapes import ShapeChart
from qmix.ecm.structure import AbstractStructure, Form, form_of
from qmix.families.parameters import AnyModel, Values, family_of, values_of, with_values
from qmix.families.shape import shapes_of
from qmix.integrate.rows import Plan, check_plan, enter
from qmix.integrate.standard import cast, make_standard
from qmix.special.arrays import Numbers, add_origin, namespace, varying_like
from qmix.special.sums import full_precision


class Problem(NamedTuple):
    """A model and its data in one dtype, with what is held."""

    model: Any
    data: Boxes
    held: Held
    pinned: Array
    pivot: Array
    form: Form | None


def pose(
    model: Any, data: Boxes, fixed: Fixed, unit_scale: Any, structure: AbstractStructure | None
) -> tuple[Problem, Numbers]:
    """The problem with the origin moved to the model's location, and that origin."""
    dtype = enter(model, data)[1].chol.dtype
    values = values_of(model)
    if values["loc"].ndim != 1:
        raise ValueError("To be estimated, loc must have shape (dim,). Use covariates instead.")
    held = parse_fixed(fixed, values)
    form = form_of(structure, data.dim, data.is_complex)
    check_fits_form(held, form)
    pinned, pivot = free_scales(values, held, data, form)
    if unit_scale is not None:
        pinned = jnp.broadcast_to(jnp.asarray(unit_scale, bool), (data.dim,))
    held["loc"] = held["loc"] | free_origins(held, data)

    origin = np.zeros(data.dim, dtype)
    if namespace(values["loc"], data.lower) is np:
        origin = np.where(data.is_ordinal, 0, values["loc"])
        data = data.replace(lower=data.lower - origin, upper=data.upper - origin)
        model = with_values(model, {"loc": values["loc"] - origin})
    data = cast(data, dtype).replace(is_exact=jnp.asarray(data.is_exact))
    model, data = varying_like((cast(model, dtype), data), model, data)
    problem = Problem(model, data, held, jnp.asarray(pinned), cast(pivot - origin, dtype), form)
    return problem, origin


def move_back(model: AnyModel, origin: Numbers) -> AnyModel:
    return with_values(model, {"loc": add_origin(origin, family_of(model).loc)})


def ecm_map(values: Values, problem: Problem, plan: Plan) -> tuple[Values, Scalar]:
    """The next parameters, and the log-likelihood at the given ones."""
    _, data, held, pinned, pivot, form = problem
    family = with_values(family_of(problem.model), values)
    shapes, dtype = shapes_of(family), data.lower.dtype
    mixing = cast(family.mixing(), dtype)
    redundant = mixing_scale_is_free(values, held, shapes)
    chart = ShapeChart.of(type(family), held, scale_is_redundant(held, shapes))
    jacobian = jnp.zeros((sum(leaf.size for leaf in jax.tree.leaves(mixing)), 0), dtype)
    if chart.free:
        jacobian = chart.linearize(chart.encode(values), family, mixing.center)[0]

    with full_precision():
        standard = make_standard(values, mixing)
        sums = e_step(standard, data, plan, jacobian)
        # Ordinal columns keep their scale in the step: if thresholds move with it, they oscillate.
        unit = free_origins(held, data) & ~held["scatter"].any(0)
        unit = np.diag(form.all_tied(unit) if form else unit)
        steps_held = Held(held | {"scatter": held["scatter"] | unit})
        coordinates, thresholds = slow_steps(values, standard, sums, held, chart, data.cuts)
        stepped = values | normal_steps(values, standard, sums, steps_held, form) | thresholds
    stepped |= chart.decode(coordinates, family, mixing.center)
    if redundant is not np.False_:
        mean = with_values(family, stepped).mixing().moment(1)
        stepped = rescale_mixing(stepped, shapes, jnp.where(redundant, 1 / mean, 1))
    stepped = pin_scales(stepped, pinned, pivot, data.cuts)
    return cast(stepped, dtype), sums.log_likelihood


@eqx.filter_jit
def _step(problem: Problem, plan: Plan) -> tuple[Any, Scalar]:
    values, log_likelihood = ecm_map(values_of(problem.model), problem, plan)
    return with_values(problem.model, values), log_likelihood


def ecm_step(
    model: AnyModel,
    data: Boxes,
    plan: Plan,
    *,
    fixed: Fixed = (),
    unit_scale: Any = None,
    structure: AbstractStructure | None = None,
) -> tuple[AnyModel, Scalar]:
    """One E-step and one round of CM-steps.

    Args:
        model: A family, or `Parameters` if the data have covariates or ordinal columns.
        data: The rows.
        plan: From `make_plan`.
        fixed: Names of parameters to hold at the model's values, or a constant boolean mask for
            each of some names.
        unit_scale: For each column, whether to rescale it to scatter 1. By default, the columns
            whose scale the data cannot tell.
        structure: `Diagonal()`, `Factor(k)` or `Toeplitz()`. By default the scatter is free.

    Returns:
        The new model, and the summed log-likelihood of the old one.
    """
    problem, origin = pose(model, data, fixed, unit_scale, structure)
    check_plan(plan, data)
    stepped, log_likelihood = _step(problem, plan)
    return move_back(stepped, origin), log_likelihood
