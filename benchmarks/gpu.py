"""Checks a GPU's answers against the CPU's, then takes all GPU timings, warm and with host work.

    python benchmarks/gpu.py [--quick]

It needs no outside data, and starts nothing new after six minutes. Without a GPU it stops, except
with --quick, which runs tiny sizes on whatever device there is.
"""

import sys
import time

import jax
import numpy as np
from batch import problems
from common import QUARTILES, autoregressive, describe_machine, distance, laws, simulate, timed

import qmix

QUICK = "--quick" in sys.argv
SHRINK = 500 if QUICK else 1
DEADLINE = time.monotonic() + 360


def on_cpu(function, *arguments, **options):
    with jax.default_device(jax.devices("cpu")[0]):
        return function(*arguments, **options)


def check_fit(name):
    law = laws(autoregressive(3 if QUICK else 10))[name]
    data = simulate(law, QUARTILES, 10_000, 0)
    reference = on_cpu(qmix.fit, type(law), data)
    gap = distance(vars(qmix.fit(type(law), data).model), reference.model, reference.stderr)
    print(f"{name} fit: {gap:.4f} standard errors from the CPU's")
    return gap < 0.1


def check_gradient():
    law = laws(autoregressive(3 if QUICK else 10))["gaussian" if QUICK else "gh"]
    data = simulate(law, QUARTILES, 2000, 0)
    plan = jax.device_get(qmix.make_plan(law, data))
    slope = jax.jit(jax.grad(lambda law, data, plan: law.log_mass(data, plan).sum()))
    ours, reference = (
        slope(law, data, plan).scatter,
        np.asarray(on_cpu(slope, law, data, plan).scatter),
    )
    gap = np.abs(np.asarray(ours) - reference).max() / np.abs(reference).max()
    print(f"gradient of log_mass: {gap:.1e} of its size from the CPU's")
    return gap < 1e-3


def report(label, target, function, data):
    if time.monotonic() > DEADLINE:
        return print(f"{label}: skipped for lack of time")
    data = data()
    first, warm = (timed(function, qmix.Gaussian, data)[0] for _ in range(2))
    print(
        f"{label}: {warm:.2f} s warm, {first:.1f} s first (goal on an H100: {target} s)", flush=True
    )


def codes(dim, rows):
    law = laws(autoregressive(dim))["gaussian"]
    x = law.sample(jax.random.key(1), rows // SHRINK)
    return np.asarray(QUARTILES(x), np.uint8)


def main():
    describe_machine()
    if jax.default_backend() == "cpu" and not QUICK:
        sys.exit('JAX sees no GPU. In a clone, install with: pip install ".[cuda]"')
    agree = [check_fit(name) for name in ("gaussian", "t")[: 2 - QUICK]] + [check_gradient()]
    dims = (3, 3) if QUICK else (10, 16)
    for dim, rows, target in zip(dims, (10**6, 10**7), (0.5, 5)):
        label = f"{rows // SHRINK:,} rows at dim {dim}"
        table = codes(dim, rows)
        report(f"{label}, as codes", target, qmix.fit, lambda t=table: qmix.Stream(t, QUARTILES))
        if rows == 10**6:
            report(f"{label}, as boxes", target, qmix.fit, lambda t=table: QUARTILES.boxes(t))
    count = 10_000 // SHRINK
    report(f"{count:,} small problems", 5, qmix.fit_batch, lambda: problems(0, count))
    sys.exit(0 if all(agree) else "The device and the CPU disagree.")


if __name__ == "__main__":
    main()
