"""Gradient descent finds the 2-bit quantizer that best locates a Gaussian.

The optimum is known (Max 1960): thresholds at 0 and 0.9816 deviations to either side.
"""

import jax
import jax.numpy as jnp
import optax

import qmix

LAW = qmix.Gaussian(loc=0.0, scatter=1.0)


def thresholds(free):
    return jnp.cumsum(jnp.concatenate([free[:1], jnp.exp(free[1:])]))


def variance(free):
    quantizer = qmix.Quantizer(thresholds(free))
    return qmix.cramer_rao(LAW, quantizer, rows=1, fixed="scatter").variance.loc[0]


def main():
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 400))

    @jax.jit
    def step(free, state):
        value, slope = jax.value_and_grad(variance)(free)
        updates, state = optimizer.update(slope, state)
        return optax.apply_updates(free, updates), state, value

    free = jnp.array([0.2, -1.0, 0.5])
    state = optimizer.init(free)
    for _ in range(400):
        free, state, value = step(free, state)
    print(f"thresholds {thresholds(free).round(4)} keep {1 / value:.2%} of the information")
    return thresholds(free)


if __name__ == "__main__":
    main()
