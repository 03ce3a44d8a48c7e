# %% [markdown]
# # A survey
#
# In 1996, 944 American voters placed themselves and two candidates from left to right, and gave
# their party, education and vote. The answers are ordered, but they are not numbers.

# %%
import matplotlib.pyplot as plt

import qmix

data = qmix.read("../examples/anes_1996.csv", ordinal=True, drop="age")
free = qmix.fit(qmix.Gaussian, data)
qmix.plot.correlation(free)

# %% [markdown]
# These are the correlations of the latent values behind the answers. Does one political axis
# explain them? A factor model has far fewer parameters, and BIC says what that costs.

# %%
one = qmix.fit(qmix.Gaussian, data, structure=qmix.Factor(1))
for name, fit in (("free", free), ("one factor", one)):
    print(f"{name}: {fit.parameter_count} parameters, BIC {fit.bic:.0f}")

# %% [markdown]
# The warning says that the axis is the one behind the vote itself. Party lies close to it, and
# education far off. Voters on the right see Clinton as further left.

# %%
plt.barh(one.names, one.loadings[:, 0], xerr=2 * one.stderr.loadings[:, 0])
plt.xlabel("loading, with two standard errors")
plt.show()
