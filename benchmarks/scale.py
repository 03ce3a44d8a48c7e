"""Growth with the rows and with the cores, at dim 10 and 2 bits, each in a new process.

python benchmarks/scale.py
"""

import os
import subprocess
import sys

import jax
from common import QUARTILES, autoregressive, describe_machine, laws, peak_gib, simulate, timed

import qmix


def measure(rows):
    law = laws(autoregressive(10))["gaussian"]
    qmix.fit(qmix.Gaussian, simulate(law, QUARTILES, 5000, 1))
    data = simulate(law, QUARTILES, rows, 0)
    seconds, fit = sorted(timed(qmix.fit, qmix.Gaussian, data) for _ in range(3))[1]
    line = (
        f"{rows} | {len(os.sched_getaffinity(0))} | {seconds:.2f} | {fit.steps} | {peak_gib():.2f}"
    )
    if len(os.sched_getaffinity(0)) > 1:
        plan = qmix.make_plan(law, data, points=16)
        steps = (timed(lambda: jax.block_until_ready(qmix.ecm_step(law, data, plan))) for _ in "12")
        line += f" | {min(step[0] for step in steps):.3f}"
    print(line)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(int(sys.argv[1]))
    else:
        describe_machine()
        print("rows | cores | fit, s | passes | peak GiB | ecm_step at 16 points, s", flush=True)
        for rows in (10**4, 10**5, 10**6):
            subprocess.run([sys.executable, __file__, str(rows)], check=True)
        # Side by side, two fits show how much the cores slow each other.
        cores = sorted(os.sched_getaffinity(0))
        for label, used in (("alone", cores[:1]), ("side by side", cores[:2])):
            print(f"One core, {label}:", flush=True)
            runs = []
            for core in used:
                os.sched_setaffinity(0, {core})
                runs.append(subprocess.Popen([sys.executable, __file__, str(10**6)]))
            assert not any(run.wait() for run in runs)
