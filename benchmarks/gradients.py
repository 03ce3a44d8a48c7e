"""What a gradient through `solve` costs, beside the solve: one core, 2,000 rows, 32 points.

python benchmarks/gradients.py

Each solve starts at the truth, which makes it short. Set JAX_ENABLE_X64=1 for float64.
"""

import jax
from common import QUARTILES, autoregressive, describe_machine, laws, simulate, timed, use_one_core

import qmix


def measure(name, quantizer, label):
    law = laws(autoregressive(5))[name]
    data = simulate(law, quantizer, 2000, 0)
    plan = qmix.make_plan(law, data, points=32)

    def estimate(data, plan, steps):
        return qmix.solve(law, data, plan, max_steps=steps).model.scatter.sum()

    seconds, memory = [], []
    for function in (estimate, jax.grad(estimate, allow_int=True)):
        compiled = jax.jit(function).lower(data, plan, 1000).compile()
        runs = [
            timed(lambda c=compiled: jax.block_until_ready(c(data, plan, 1000))) for _ in range(2)
        ]
        seconds.append(min(run[0] for run in runs))
        memory.append(compiled.memory_analysis().temp_size_in_bytes / 2**20)
    print(
        f"{name}, {label}: solve {seconds[0]:.2f} s, with its gradient {seconds[1]:.2f} s "
        f"({seconds[1] / seconds[0]:.1f} times); memory {memory[0]:.0f} and {memory[1]:.0f} MiB",
        flush=True,
    )


if __name__ == "__main__":
    use_one_core()
    describe_machine()
    measure("gaussian", QUARTILES, "2 bits")
    measure("gaussian", qmix.Quantizer.sign(), "1 bit")
    measure("t", QUARTILES, "2 bits")
