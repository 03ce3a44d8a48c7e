"""Convergence: plain ECM on 10,000 rows at dim 5, with the shape held."""

import jax
import jax.numpy as jnp
import numpy as np

import qmix
from experiments import draws, panels, paper_laws, regular_seeds, show

GROUPS = ("loc", "skew", "scatter")
ONE_BIT, TWO_BITS = qmix.Quantizer.sign(0.3), qmix.Quantizer([0.3, 2.0, 4.5])
# One bit hardly tells a skew, and sends ECM to a singular scatter, where there is no rate.
CASES = {
    "Gaussian, 1 bit": ("gaussian", ONE_BIT),
    "t, 1 bit": ("t", ONE_BIT),
    "skew t, 2 bits": ("skew-t", TWO_BITS),
    "GH, 2 bits": ("gh", TWO_BITS),
}
CLOSE = 1e-5


def plain_path(start, solution, step, groups):
    """Each group's distance to the solution, after each plain step until all are close."""

    @jax.jit
    def hundred(model, solution):
        def advance(model, _):
            model = step(model)
            gaps = [jnp.linalg.norm(getattr(model, g) - getattr(solution, g)) for g in groups]
            return model, jnp.array(gaps)

        return jax.lax.scan(advance, model, length=100)

    (model, solution), gaps = jax.tree.map(jnp.asarray, (start, solution)), []
    while not gaps or (np.linalg.norm(gaps[-1][-1]) > CLOSE and len(gaps) < 200):
        model, found = hundred(model, solution)
        gaps.append(np.asarray(found))
    gaps = np.concatenate(gaps)
    return gaps[: np.argmax(np.linalg.norm(gaps, axis=1) < CLOSE) or None]


def measure(name, quantizer, dim):
    law = paper_laws(dim, regular_seeds(dim, 1)[0])[name]
    codes = quantizer(draws(law, 1, 10_000)[0])
    data = quantizer.boxes(*np.unique(codes, axis=0, return_counts=True))
    held = {field: True for field in vars(law) if field not in GROUPS}
    groups = [g for g in GROUPS if hasattr(law, g)]

    plan = qmix.make_plan(law, data, points=256 if quantizer is ONE_BIT else 64)
    start = type(law)(**vars(law) | {"scatter": law.scatter * (1 + np.eye(dim)) / 2})
    fast = qmix.solve(start, data, plan, fixed=held, max_steps=3000)
    assert fast.converged, f"{name} has no interior fixed point"
    rates = qmix.convergence_rate(fast.model, data, plan, fixed=held)
    gaps = plain_path(
        start, fast.model, lambda m: qmix.ecm_step(m, data, plan, fixed=held)[0], groups
    )
    total = np.linalg.norm(gaps, axis=1)
    late = total[3 * len(total) // 4 :]
    observed = (late[-1] / late[0]) ** (1 / (len(late) - 1))
    # On to SQUAREM's own stopping rule, a step of 1e-9, at the observed rate.
    plain = len(total) + np.log(1e-9 / (total[-1] * (1 - observed))) / np.log(observed)
    row = [1 - observed, 1 - rates.overall, 1 - max(rates[1:]), round(plain), int(fast.steps)]
    return row, dict(zip(groups, gaps.T))


def run(quick):
    cases = dict([*CASES.items()][: 1 if quick else None])
    figure, axes = panels(len(cases))
    rows = []
    for (label, (name, quantizer)), panel in zip(cases.items(), axes):
        with jax.enable_x64(True):
            row, curves = measure(name, quantizer, 2 if quick else 5)
        rows.append([label, *row])
        for group, curve in curves.items():
            panel.semilogy(curve, label=group, color=f"C{GROUPS.index(group)}")
        panel.set(title=label, xlabel="plain ECM step", ylabel="distance to the solution")
        panel.legend(frameon=False)
    headers = ("1 - observed rate", "1 - overall", "1 - largest block", "ECM", "SQUAREM")
    show(rows, "data", *headers)
    return figure
