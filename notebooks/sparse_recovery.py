# %% [markdown]
# # A sparse signal from signs
#
# A signal has 400 entries, of which 8 are not zero. We see 300 noisy projections of it, and of
# each only the sign: 300 bits in all.

# %%
import matplotlib.pyplot as plt
import numpy as np

import qmix

rng = np.random.default_rng(0)
signal = np.zeros(400)
signal[rng.choice(400, 8, replace=False)] = rng.choice([-1, 1], 8) * rng.uniform(0.5, 1.5, 8)
signal /= np.linalg.norm(signal)
matrix = rng.normal(size=(300, 400))
sign = qmix.Quantizer.sign()
codes = sign(matrix @ signal + 0.3 * rng.normal(size=300))

result = qmix.recover_sparse(matrix, sign.boxes(codes))
result

# %% [markdown]
# Signs cannot tell the signal's norm, as the note says, so compare directions. Projecting the
# signs back buries the smaller entries in noise. The fit chooses its own sparsity and finds them.

# %%
estimates = {"back-projection": matrix.T @ (2 * codes - 1), "qmix": np.asarray(result.signal)}
for axes, (name, estimate) in zip(plt.subplots(2, sharex=True)[1], estimates.items()):
    unit = estimate / np.linalg.norm(estimate)
    axes.plot(unit, linewidth=0.8)
    axes.plot(np.flatnonzero(signal), signal[signal != 0], "o", fillstyle="none")
    axes.set_title(f"{name}: cosine {unit @ signal:.2f} with the truth (circles)")
plt.show()
