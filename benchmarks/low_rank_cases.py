"""Problems on which `fit_pmf` and `factorize` are both benchmarked and tested."""

import json

import numpy as np
import pandas as pd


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
