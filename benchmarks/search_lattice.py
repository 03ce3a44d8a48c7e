"""Finds the generating vector in `qmix/integrate/lattice.py`. Takes about a minute.

Component by component, it keeps the random candidate whose worst relative P2 discrepancy over
all sizes from 8 to 65,536 points is least, so that one vector serves every size.
"""

import numpy as np

LEVELS, COORDINATES, CANDIDATES = 16, 130, 400


def main():
    rng = np.random.default_rng(0)
    size = 2**LEVELS
    index = np.arange(size)
    bernoulli = 2 * np.pi**2 * ((index / size) ** 2 - index / size + 1 / 6)
    product, vector = np.ones(size), []
    for coordinate in range(COORDINATES):
        factor = 1 + (0.01 + 0.15 / (1 + coordinate)) * bernoulli
        candidates = 2 * rng.integers(2**23, size=CANDIDATES) + 1 if coordinate else [1]
        errors = []
        for candidate in candidates:
            terms = product * factor[index * candidate % size]
            errors.append([terms[:: 2**k].mean() - 1 for k in range(LEVELS - 2)])
        ratios = np.array(errors) / np.min(errors, axis=0)
        best = int(candidates[np.argmin(ratios.max(1) + ratios.mean(1) + ratios[:, -4:].mean(1))])
        vector.append(best)
        product *= factor[index * best % size]
    print(vector)


if __name__ == "__main__":
    main()
