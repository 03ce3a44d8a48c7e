# %% [markdown]
# # Training with optax, sampling with NumPyro
#
# A sensor's output grows with the temperature, and its noise has heavy tails. Its 3-bit converter
# saturates at both ends. We want the calibration line, and how sure we can be of it.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import paramax
from numpyro.infer import MCMC, NUTS, init_to_value

import qmix
from qmix.numpyro import Quantized, StudentT

rng = np.random.default_rng(0)
temperature = jnp.asarray(rng.uniform(-2, 2, 150))
quantizer = qmix.Quantizer.uniform(3, -2, 2)
codes = quantizer(0.3 + 1.5 * temperature + 0.4 * rng.standard_t(4, 150))

# %% [markdown]
# `trainable` makes the noise law safe for any optimiser, and `shifted` gives each row its own
# location. A network could take the place of the line.


# %%
def loss(parameters):
    slope, noise = paramax.unwrap(parameters)
    return -noise.shifted(slope * temperature).log_mass(quantizer.boxes(codes)).mean()


@jax.jit
def step(parameters, state):
    updates, state = optimizer.update(jax.grad(loss)(parameters), state)
    return optax.apply_updates(parameters, updates), state


optimizer = optax.adam(0.05)
parameters = (jnp.zeros(()), qmix.trainable(qmix.StudentT(loc=0.0, scatter=1.0, df=4), fixed="df"))
state = optimizer.init(parameters)
for _ in range(300):
    parameters, state = step(parameters, state)
slope, noise = paramax.unwrap(parameters)

middles, ends = np.linspace(-1.75, 1.75, 8)[codes], np.array([-2, 2])
plt.plot(temperature, middles, ".", color="gray", label="cell middles")
plt.plot(ends, np.polyval(np.polyfit(temperature, middles, 1), ends), label="least squares")
plt.plot(ends, noise.loc + slope * ends, label="likelihood")
plt.plot(ends, 0.3 + 1.5 * ends, "k:", label="truth")
plt.legend()
plt.show()

# %% [markdown]
# The same likelihood is a NumPyro distribution, and the trained values are a good start for NUTS.


# %%
def model(codes):
    slope = numpyro.sample("slope", dist.Normal(0, 5))
    offset = numpyro.sample("offset", dist.Normal(0, 5))
    scatter = numpyro.sample("scatter", dist.LogNormal(-1, 2))
    law = StudentT(offset + slope * temperature, scatter, df=4.0)
    with numpyro.plate("rows", len(codes)):
        numpyro.sample("codes", Quantized(law, quantizer), obs=codes)


start = {"slope": slope, "offset": noise.loc[0], "scatter": noise.scatter[0, 0]}
kernel = NUTS(model, init_strategy=init_to_value(values=start))
sampler = MCMC(kernel, num_warmup=150, num_samples=400, progress_bar=False)
sampler.run(jax.random.key(0), codes)

draws = sampler.get_samples()
plt.plot(draws["slope"], draws["offset"], ".", alpha=0.4, label="posterior")
plt.plot(1.5, 0.3, "k+", markersize=15, label="truth")
plt.gca().set(xlabel="slope", ylabel="offset")
plt.legend()
plt.show()
