# %% [markdown]
# # A first fit
#
# Two sensors report only which of four cells their value fell in. Most of the spread lies beyond
# the outer thresholds. What were the mean and the covariance?

# %%
import matplotlib.pyplot as plt
import numpy as np

import qmix

truth = np.array([[4.0, 3.2], [3.2, 4.0]])
x = np.random.default_rng(0).multivariate_normal([0.5, -0.5], truth, 5000)
quantizer = qmix.Quantizer([-1.0, 0.0, 1.0])
codes = quantizer(x)

plt.scatter(*x.T, s=3, c=codes.sum(1) % 2, cmap="Paired")
plt.title("Only the cell of each point is kept")
plt.show()

# %% [markdown]
# Putting each value at the middle of its cell shrinks the variances and the correlation.

# %%
np.cov(codes.T - 1.5).round(2)

# %% [markdown]
# The likelihood of the cells gives back the scatter, 4 and 3.2, within its standard errors.

# %%
data = quantizer.boxes(codes)
result = qmix.fit(qmix.Gaussian, data)
result

# %% [markdown]
# The fit also says where in its cell each value probably was. The other column helps.

# %%
mean, std = result.impute(data)
plt.scatter(x[:, 0], mean[:, 0], s=3)
plt.gca().set(xlabel="true value", ylabel="imputed value")
plt.show()
