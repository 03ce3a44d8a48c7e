"""Problems on which `fit_pmf` and `factorize` are both benchmarked and tested."""

import json

import numpy as np
import pandas as pd
from scipy import stats


def latent_class_case(folder):
    codes = np.genfromtxt(folder / "data.csv", delimiter=",", skip_header=1)
    return codes, json.loads((folder / "expected.json").read_text())


def simulate_classes(rows, variables, levels, rank, seed=0, missing=0.3):
    """Codes from 1, with the weights and the factors, shape (variables, levels, rank)."""
    rng = np.random.default_rng(seed)
    weights = np.arange(rank + 2.0, 2, -1)
    weights /= weights.sum()
    factors = rng.dirichlet(np.full(levels, 2.0), (variables, rank)).transpose(0, 2, 1)
    below = factors.cumsum(1)[:, :-1, rng.choice(rank, rows, p=weights)]
    codes = 1.0 + (rng.random((variables, 1, rows)) > below).sum(1).T
    return np.where(rng.random(codes.shape) < missing, np.nan, codes), weights, factors


def movielens(path):
    """Users by the 100 most rated movies: the ratings to train on, and those to test on."""
    ratings = pd.read_csv(path)
    movies = ratings.groupby("item").size().sort_values(ascending=False, kind="stable").index[:100]
    table = ratings[ratings.item.isin(movies)].pivot(index="user", columns="item", values="rating")
    table = table[table.count(axis=1) >= 2]
    held = np.add.outer(table.index.to_numpy(), table.columns.to_numpy()) % 5 == 0
    return np.where(held, np.nan, table), np.where(held, table, np.nan)


def errors(predicted, truth):
    """The RMSE and the MAE."""
    gaps = predicted - truth
    return np.sqrt(np.nanmean(gaps**2)), np.nanmean(np.abs(gaps))


def _power(p, sigma):
    return stats.gennorm(p, scale=sigma * p ** (1 / p))


# Each kind of noise, as shares of all entries with their laws. A fifth of the entries is missing.
NOISES = {
    "gauss": [(0.8, stats.norm(0, 0.2))],
    "laplace": [(0.8, stats.laplace(0, 0.2 / 2**0.5))],
    "ep": [(0.8, _power(0.2, 0.2))],
    "sparse": [(0.1, stats.uniform(-20, 40))],
    "mix 1": [(0.2, stats.uniform(-5, 10)), (0.2, stats.norm(0, 0.2)), (0.4, stats.norm(0, 0.1))],
    "mix 2": [
        (0.3, _power(0.5, 0.1)),
        (0.4, stats.laplace(0, 0.3 / 2**0.5)),
        (0.1, stats.norm(0, 0.1)),
    ],
}
# The shapes and penalties of the demonstrations of Cao et al.
HAND_PICKED = {
    "gauss": ((1.5, 2, 1.8, 0.1), 0.15),
    "laplace": ((1, 1.5, 1.8, 0.1), 0.01),
    "ep": ((0.2, 0.5, 1, 2), 0.12),
    "sparse": ((2, 2, 2, 2), 0.02),
    "mix 1": ((1.5, 2, 1.8, 1.2, 0.2), 0.005),
    "mix 2": ((2, 1.8, 1, 0.5, 0.1), 0.005),
}


def noisy_matrix(noise, seed, shape=(40, 20), rank=4, missing=0.2):
    """The observed matrix and the true one."""
    rng = np.random.default_rng([seed, list(NOISES).index(noise)])
    truth = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    parts = [np.full(round(missing * truth.size), np.nan)]
    for share, law in NOISES[noise]:
        parts.append(law.rvs(round(share * (1 - missing) / 0.8 * truth.size), random_state=rng))
    added = np.concatenate([*parts, np.zeros(truth.size)])[: truth.size]
    return truth + rng.permutation(added).reshape(shape), truth


def relative_error(estimate, truth):
    """Squared."""
    return np.sum((estimate - truth) ** 2) / np.sum(truth**2)


def spoiled(image, seed=0):
    """An image in [0, 1] with 20% gaps, 15% salt and pepper, and two strengths of normal noise."""
    rng = np.random.default_rng(seed)
    kind = rng.random(image.shape)
    noisy = image + np.where(kind < 0.55, 0.1, 0.02) * rng.normal(size=image.shape)
    return np.select([kind < 0.2, kind < 0.35], [np.nan, rng.integers(0, 2, image.shape)], noisy)


def truncated_svd(matrix, rank):
    """With each gap at its column's mean."""
    u, values, vt = np.linalg.svd(np.where(np.isnan(matrix), np.nanmean(matrix, 0), matrix), False)
    return (u[:, :rank] * values[:rank]) @ vt[:rank]
