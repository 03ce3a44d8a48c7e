"""Climbing by ECM, for `fit(solver=...)`."""

import jax
import numpy as np
import optimistix as optx

from qmix.ecm.solve import solve
from qmix.ecm.structure import Structured
from qmix.estimation.progress import Progress
from qmix.estimation.setup import Setup
from qmix.families.parameters import Values, values_of, with_values
from qmix.integrate.rows import make_plan

_ECM_ROUNDS, _ECM_STEPS = 20, 30


def run_ecm(
    setup: Setup, solver: optx.AbstractFixedPointSolver, seed: int, progress: Progress
) -> Values:
    """ECM in short compiled runs, so that Ctrl-C stops it and the plan keeps up."""
    data, key = setup.data, jax.random.key(seed % 2**32)
    model = with_values(setup.template, setup.starts[0])
    held = setup.held | {
        "scatter": setup.held["scatter"]
        & ~np.diag(setup.pinned & ~np.diagonal(setup.undetermined["scatter"]))
    }
    if setup.form:  # the map wants a start within the form
        variances = np.diagonal(setup.held["scatter"])
        scatter = Structured.near(setup.form, setup.starts[0]["scatter"], variances).scatter
        model = with_values(model, {"scatter": scatter})
    points = min(max(2**16 // data.rows, 32), 1024)
    plan = None
    for round_number in range(_ECM_ROUNDS):
        if round_number < 3:
            plan = make_plan(model, data, key=key, points=points)
        solution = solve(
            model,
            data,
            plan,
            fixed=held,
            structure=setup.structure,
            solver=solver,
            max_steps=_ECM_STEPS,
        )
        progress(1.0)
        progress.passes += int(solution.steps) - 1
        model = jax.tree.map(np.asarray, solution.model)
        if solution.converged:
            break
    return values_of(model)
