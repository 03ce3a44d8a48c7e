"""First and warm calls, through the command, Python and `jit`, and the smallest warm fits.

python benchmarks/interfaces.py
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from common import CASES, QUARTILES, autoregressive, describe_machine, laws, simulate, timed

import qmix

FIRST_CALL = """
import numpy as np, qmix
rng, lags = np.random.default_rng(0), abs(np.arange(10) - np.arange(10)[:, None])
x = rng.multivariate_normal(np.zeros(10), 0.5**lags, 10_000)
x *= 1 if "{family}" == "Gaussian" else np.sqrt(rng.wald(1, 1, (10_000, 1)))
quantizer = qmix.Quantizer([-0.6745, 0.0, 0.6745])
qmix.fit(qmix.{family}, quantizer.boxes(quantizer(x)))
"""


def process(cache, *arguments):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
    options = {"env": environment, "check": True, "capture_output": True}
    return timed(subprocess.run, [sys.executable, *map(str, arguments)], **options)[0]


def commands():
    print(f"qmix --help: {process('', '-m', 'qmix', '--help'):.2f} s")
    survey = CASES / "real" / "bfi_agree" / "data.csv"
    if not survey.exists():
        return print(f"Skipped the command: {survey} is absent.")
    with tempfile.TemporaryDirectory() as folder:
        cache, other = str(Path(folder, "cache")), Path(folder, "other.csv")
        other.write_text("".join(survey.read_text().splitlines(True)[:-400]))
        for label, path in (("no cache", survey), ("cached", survey), ("400 rows fewer", other)):
            before = len(list(Path(cache).glob("*")))
            seconds = process(cache, "-m", "qmix", "fit", path, "--ordinal")
            added = len(list(Path(cache).glob("*"))) - before
            print(f"qmix fit bfi_agree, {label}: {seconds:.1f} s, {added} new programs", flush=True)


def warm(function, repeats):
    first = timed(lambda: jax.block_until_ready(function()))[0]
    later = [timed(lambda: jax.block_until_ready(function()))[0] for _ in range(repeats)]
    return f"first {first:.1f} s, warm {1e3 * np.median(later):.1f} ms"


def one_column():
    x = np.random.default_rng(0).standard_t(5, 300)
    samples = {
        "2 bits": QUARTILES.boxes(QUARTILES(x)),
        "censored": qmix.Boxes(np.where(x < -0.5, -np.inf, x), np.maximum(x, -0.5)),
        "rounded": qmix.Boxes.rounded(x.round(1), 0.1),
    }
    for label, data in samples.items():
        print(
            f"one Gaussian column, {label}:", warm(lambda d=data: qmix.fit(qmix.Gaussian, d), 100)
        )
    print("one t column, rounded:", warm(lambda: qmix.fit(qmix.StudentT, data), 20), flush=True)


def inside_jit(dim, rows):
    law = laws(autoregressive(dim, 0.6))["gaussian"]
    data = simulate(law, QUARTILES, rows, 0)
    calls = {
        "fit": lambda: qmix.fit(qmix.Gaussian, data),
        "jit log_mass and its gradient": lambda: slope(law, data),
        "jit solve": lambda: solve(law, data),
    }
    slope = jax.jit(jax.grad(lambda law, data: law.log_mass(data, points=32).sum()))
    solve = jax.jit(lambda law, data: qmix.solve(law, data, qmix.make_plan(law, data, points=32)))
    for label, call in calls.items():
        print(f"dim {dim}, {rows:,} rows, {label}:", warm(call, 2), flush=True)


if __name__ == "__main__":
    describe_machine()
    commands()
    for family in ("Gaussian", "StudentT"):
        seconds = process("", "-c", FIRST_CALL.format(family=family))
        print(f"a new process that fits one {family}, dim 10: {seconds:.1f} s", flush=True)
    one_column()
    inside_jit(3, 500)
    inside_jit(7, 20_000)
