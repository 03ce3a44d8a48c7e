# %% [markdown]
# # Heavy tails in binned returns
#
# Ten years of daily returns of two assets, simulated with heavy tails and a lean towards losses.
# The record keeps them in half-percent bins, and everything past 3% in one bin.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np

import qmix

truth = qmix.SkewT(loc=[0.2, 0.2], scatter=[[0.6, 0.4], [0.4, 0.8]], skew=[-0.1, -0.1], df=5.0)
x = np.asarray(truth.sample(jax.random.key(0), 2500))
quantizer = qmix.Quantizer(np.arange(-3, 3.1, 0.5))
data = quantizer.boxes(quantizer(x), names=["first", "second"])

ranking = qmix.compare(data, ["gaussian", "t", "skew-t"])
ranking

# %%
qmix.plot.shares(ranking.best, data)

# %% [markdown]
# No loss past 3% was ever recorded as a number. The heavy-tailed fits still say how often the
# larger ones come, where the Gaussian rules them out.

# %%
losses = np.linspace(1, 7, 25)
beyond = qmix.Boxes(np.full((25, 2), -np.inf), np.stack([-losses, np.full(25, np.inf)], 1))
for name, fit in ranking.items():
    plt.semilogy(losses, np.exp(fit.log_mass(beyond)), label=name)
plt.plot(losses, (x[:, :1] < -losses).mean(0), "k.", label="before binning")
plt.axvline(3, color="gray", linestyle=":")
plt.gca().set(xlabel="loss, %", ylabel="share of days with a larger loss", ylim=(1e-5, 0.3))
plt.legend()
plt.show()
