"""Growth with the rows at dim 10 and 2 bits: a pass at equal points, a whole fit, peak memory.

python benchmarks/scale.py
"""

import subprocess
import sys

import jax
from common import QUARTILES, autoregressive, describe_machine, laws, peak_gib, simulate, timed

import qmix


def measure(rows):
    law = laws(autoregressive(10))["gaussian"]
    qmix.fit(qmix.Gaussian, simulate(law, QUARTILES, 5000, 1))
    data = simulate(law, QUARTILES, rows, 0)
    seconds, fit = timed(qmix.fit, qmix.Gaussian, data)
    peak = peak_gib()
    plan = qmix.make_plan(law, data, points=16)
    step = min(
        timed(lambda: jax.block_until_ready(qmix.ecm_step(law, data, plan)))[0] for _ in range(3)
    )
    print(f"{rows} | {seconds:.2f} | {fit.steps} | {peak:.2f} | {step:.3f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(int(sys.argv[1]))
    else:
        describe_machine()
        print("rows | fit, s | passes | peak GiB | ecm_step at 16 points, s", flush=True)
        for rows in (10**4, 10**5, 10**6):
            subprocess.run([sys.executable, __file__, str(rows)], check=True)
