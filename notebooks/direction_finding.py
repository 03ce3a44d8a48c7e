# %% [markdown]
# # Direction finding with one bit
#
# Eight antennas in a line, half a wavelength apart, hear two sources. Each keeps only the signs
# of the real and imaginary parts of its signal.

# %%
import matplotlib.pyplot as plt
import numpy as np

import qmix


def steering(degrees):
    return np.exp(1j * np.pi * np.arange(8)[:, None] * np.sin(np.radians(degrees)))


rng, angles = np.random.default_rng(0), np.array([-10.0, 15.0])
sources, noise = (rng.normal(size=(500, count, 2)) @ [1, 1j] for count in (2, 8))
sign = qmix.Quantizer.sign()
codes = sign(3 * sources @ steering(angles).T + noise)

# %% [markdown]
# The arcsine law estimates each pair's correlation alone. The likelihood uses all sixteen signs
# together, and that the scatter of such an array is Toeplitz.

# %%
result = qmix.fit(qmix.Gaussian, sign.boxes(codes), structure=qmix.Toeplitz(), fixed={"loc": 0})
estimates = {"arcsine law": qmix.baselines.arcsine(codes), "qmix": result.hermitian_scatter / 2}

for name, scatter in estimates.items():
    plt.plot(np.linalg.eigvalsh(scatter)[::-1], "o-", label=name)
plt.gca().set(yscale="log", title="Two eigenvalues stand above the noise")
plt.legend()
plt.show()

# %% [markdown]
# MUSIC looks for the directions that are orthogonal to the six weak eigenvectors.

# %%
grid = np.linspace(-40, 40, 1601)
for name, scatter in estimates.items():
    weak = np.linalg.eigh(scatter)[1][:, :-2]
    plt.semilogy(grid, 1 / (abs(weak.conj().T @ steering(grid)) ** 2).sum(0), label=name)
for angle in angles:
    plt.axvline(angle, color="gray", linestyle=":")
plt.gca().set(xlabel="degrees", ylabel="MUSIC spectrum")
plt.legend()
plt.show()
