"""Convergence: plain ECM from 10,000 rows cut at 0.3, at dim 5, with the shape held."""

import jax
import jax.numpy as jnp
import numpy as np

import qmix
from experiments import draws, panels, paper_laws, show

GROUPS = ("loc", "skew", "scatter")


def interior_problem(name, dim, count):
    """Of some parameter draws, the one that these bits determine best.

    With a free skew most have their maximum on a boundary, where there is no linear rate.
    """
    quantizer, laws = (
        qmix.Quantizer.sign(0.3),
        [paper_laws(dim, seed)[name] for seed in range(count)],
    )
    held = tuple(field for field in vars(laws[0]) if field not in GROUPS)

    def doubt(law):
        variance = qmix.cramer_rao(law, quantizer, 1, fixed=held, points=64).variance
        spread = np.mean(variance.get("skew", variance.loc) / np.diagonal(law.scatter))
        return spread / np.linalg.eigvalsh(law.scatter)[0]

    for seed in np.argsort([doubt(law) for law in laws]):
        codes = quantizer(draws(laws[seed], 1, 10_000)[0])
        data = quantizer.boxes(*np.unique(codes, axis=0, return_counts=True))
        fixed = {field: getattr(laws[seed], field) for field in held}
        if (fit := qmix.fit(type(laws[seed]), data, fixed=fixed, accuracy=0.5)).converged:
            return seed, fit.model, data, held
    raise RuntimeError(f"No draw of {name} has an interior maximum.")


def measure(name, dim, count):
    seed, fitted, data, held = interior_problem(name, dim, count)
    # A skew is weakly determined, so that with few points noise would make another maximum.
    plan = qmix.make_plan(fitted, data, points=512 if hasattr(fitted, "skew") else 64)
    groups = [group for group in GROUPS if hasattr(fitted, group)]
    half = {group: getattr(fitted, group) / 2 for group in groups}
    half["scatter"] += np.eye(dim) / 2
    start = type(fitted)(**vars(fitted) | half)
    fast = qmix.solve(start, data, plan, fixed=held, max_steps=20_000)
    rates = qmix.convergence_rate(fast.model, data, plan, fixed=held)

    @jax.jit
    def path(model, solution):
        def step(model, _):
            model = qmix.ecm_step(model, data, plan, fixed=held)[0]
            gaps = [jnp.linalg.norm(getattr(model, g) - getattr(solution, g)) for g in groups]
            return model, jnp.array(gaps)

        return jax.lax.scan(step, model, length=100)

    model, gaps = jax.tree.map(jnp.asarray, start), []
    while not gaps or (gaps[-1][-1].max() > 1e-4 and len(gaps) < 1000):
        model, found = path(model, jax.tree.map(jnp.asarray, fast.model))
        gaps.append(np.asarray(found))
    gaps = np.concatenate(gaps)
    total = np.linalg.norm(gaps, axis=1)
    end = np.argmax(total < 1e-4) or len(total) - 1
    begin = 3 * end // 4
    observed = (total[end] / total[begin]) ** (1 / (end - begin))
    # The same stopping rule as SQUAREM's, a step of 1e-9, extrapolated at the observed rate.
    plain = end + np.log(1e-9 / (total[end] * (1 - observed))) / np.log(observed)
    row = [
        name,
        seed,
        1 - observed,
        1 - rates.overall,
        1 - max(rates[1:]),
        end,
        round(plain),
        int(fast.steps),
    ]
    return row, dict(zip(groups, gaps[:end].T))


def run(quick):
    names = ["gaussian"] if quick else ["gaussian", "t", "skew-t", "gh"]
    figure, axes = panels(len(names))
    rows = []
    for name, panel in zip(names, axes):
        with jax.enable_x64(True):
            row, curves = measure(name, 3 if quick else 5, 2 if quick else 200)
        rows.append(row)
        print(*row, flush=True)
        for group, curve in curves.items():
            panel.semilogy(curve, label=group)
        panel.set(title=name, xlabel="plain ECM step", ylabel="distance to the solution")
        panel.legend(frameon=False)
    show(
        rows,
        "family",
        "draw",
        "1 - observed rate",
        "1 - overall",
        "1 - largest block",
        "ECM steps to 1e-4",
        "to the end, projected",
        "SQUAREM to the end",
    )
    return figure
