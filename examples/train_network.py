"""A network learns a curve from four-level targets: by likelihood, and from cell midpoints."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import paramax

import qmix

QUANTIZER = qmix.Quantizer([-1.0, 0.0, 1.0])
MIDPOINTS = jnp.array([-1.5, -0.5, 0.5, 1.5])


def curve(x):
    return 2 * jnp.sin(2 * x)


def likelihood_loss(model, x, codes):
    network, noise = paramax.unwrap(model)
    return -noise.shifted(jax.vmap(network)(x)).log_mass(QUANTIZER.boxes(codes)).mean()


def midpoint_loss(model, x, codes):
    return ((jax.vmap(model[0])(x) - MIDPOINTS[codes]) ** 2).mean()


def train(loss, model, x, codes, key, steps=1500):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, steps))

    @eqx.filter_jit
    def step(model, state, key):
        batch = jax.random.choice(key, len(x), (256,))
        updates, state = optimizer.update(
            eqx.filter_grad(loss)(model, x[batch], codes[batch]), state
        )
        return eqx.apply_updates(model, updates), state

    state = optimizer.init(eqx.filter(model, eqx.is_array))
    for part in jax.random.split(key, steps):
        model, state = step(model, state, part)
    return paramax.unwrap(model)


def main():
    keys = jax.random.split(jax.random.key(0), 4)
    x = jax.random.uniform(keys[0], (20_000, 1), minval=-2, maxval=2)
    codes = QUANTIZER(curve(x) + 0.7 * jax.random.normal(keys[1], x.shape))
    network = eqx.nn.MLP(1, 1, 32, 2, jax.nn.tanh, key=keys[2])
    noise = qmix.trainable(qmix.Gaussian(loc=0.0, scatter=1.0), fixed="loc")

    errors = {}
    for name, loss in (("likelihood", likelihood_loss), ("midpoints", midpoint_loss)):
        trained, law = train(loss, (network, noise), x, codes, keys[3])
        errors[name] = float(jnp.sqrt(jnp.mean((jax.vmap(trained)(x) - curve(x)) ** 2)))
        print(f"{name}: the curve is off by {errors[name]:.3f}")
        if loss is likelihood_loss:
            print(f"  noise deviation {law.scatter[0, 0] ** 0.5:.2f}, truly 0.70")
    return errors


if __name__ == "__main__":
    main()
