"""How fast plain ECM converges at a fit."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from qmix.data.boxes import Boxes, checked_data
from qmix.data.merge import merge_rows
from qmix.ecm.constraints import Fixed, free_origins, parse_fixed
from qmix.ecm.step import ecm_step
from qmix.ecm.structure import AbstractStructure
from qmix.estimation.host import host_numerics
from qmix.estimation.predict import conform
from qmix.estimation.result import Fit
from qmix.estimation.setup import as_float64
from qmix.families.base import AbstractFamily
from qmix.families.parameters import Parameters, Values, values_of, with_values
from qmix.integrate.rows import Plan, as_key, make_plan
from qmix.integrate.standard import threshold_places

_STEP = 1e-6
_WORK = 2**19
_MAX_PARAMETERS = 1000


class Rates(NamedTuple):
    """The factor by which each step shrinks the error: near 1 is slow.

    `overall` is the spectral radius of the map's Jacobian. The others are those of its diagonal
    blocks, which leave out the coupling between groups. One that is held or absent has 0.
    """

    overall: float
    loc: float
    skew: float
    scatter: float


def _units(values: Values, data: Boxes) -> Values:
    scale = np.sqrt(np.diagonal(values["scatter"]))
    units = {"loc": scale, "skew": scale, "scatter": scale * scale[:, None]}
    units["thresholds"] = scale[threshold_places(data.cuts)[0]]
    if data.covariates is not None:
        units["coef"] = scale / np.maximum(np.abs(data.covariates).max(0), 1e-300)[:, None]
    return {name: units.get(name, np.abs(value) + 0.1) for name, value in values.items()}


def convergence_rate(
    fit: Fit | AbstractFamily | Parameters,
    data: Boxes,
    plan: Plan | None = None,
    *,
    fixed: Fixed = None,
    covariates: Any = None,
    structure: AbstractStructure | None = None,
    key: PRNGKeyArray | None = None,
) -> Rates:
    """The linear rate of `ecm_step` at its fixed point, by one pass for each parameter.

    Args:
        fit: A `Fit`, or the model that `solve` found.
        data, covariates: What it was fitted to.
        plan: The plan of a `solve`. By default one is made, from `key`.
        fixed, structure: As for `ecm_step`. By default those of the `Fit`.
    """
    model, data = fit, as_float64(checked_data(data, covariates))
    if isinstance(fit, Fit):
        model, data = fit.parameters, conform(data, fit.names, fit.covariate_names, fit.levels)
        fixed, structure = fit.fixed if fixed is None else fixed, structure or fit.structure
    with host_numerics(data.dim):
        model = as_float64(model)
        values = values_of(model)
        held = parse_fixed(fixed, values)
        free = {name: ~mask for name, mask in held.items()}
        free["loc"] &= ~free_origins(held, data)
        free["scatter"] = np.tril(free["scatter"])
        owners = np.concatenate([[name] * int(mask.sum()) for name, mask in free.items()])
        if len(owners) > _MAX_PARAMETERS:
            raise ValueError(f"There are {len(owners)} parameters; the limit is {_MAX_PARAMETERS}.")
        if plan is None:
            data = merge_rows(data)
            points = min(max(_WORK // data.lower.size, 16), 4096)
            plan = make_plan(model, data, key=as_key(key), points=points)
        units = _units(values, data)

        def image(move: np.ndarray) -> np.ndarray:
            changes = {name: np.zeros(value.shape) for name, value in values.items()}
            for name, change in changes.items():
                change[free[name]] = move[owners == name]
            changes["scatter"] += np.tril(changes["scatter"], -1).T
            moved = with_values(model, {n: values[n] + units[n] * changes[n] for n in values})
            stepped = ecm_step(moved, data, plan, fixed=fixed, structure=structure)[0]
            new = jax.device_get(values_of(stepped))
            return np.concatenate([((new[n] - values[n]) / units[n])[free[n]] for n in values])

        base = image(np.zeros(len(owners)))
        jacobian = np.array([image(_STEP * axis) - base for axis in np.eye(len(owners))]) / _STEP
    if not np.isfinite(jacobian).all():
        raise ValueError("The ECM map is not finite here. The rate needs an interior maximum.")

    def radius(block: np.ndarray) -> float:
        return float(np.abs(np.linalg.eigvals(jacobian[np.ix_(block, block)])).max(initial=0))

    blocks = (np.isin(owners, names) for names in (["loc", "coef"], ["skew"], ["scatter"]))
    return Rates(radius(np.ones(len(owners), bool)), *map(radius, blocks))
