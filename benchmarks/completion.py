"""Matrix completion on one core: beside myFM, the paper's table, noise families, and scale.

python benchmarks/completion.py [ml-1m] [ml-100k] [paper] [families] [scale] [--no-peer]
"""

import functools
import importlib.util
import resource
import sys
import time

import numpy as np
from common import CASES, describe_machine, timed, use_one_core
from scipy import sparse

import qmix

STARS = np.arange(1, 6)


@functools.cache
def movielens(name):
    """40% of the rows to train on and 60% to test on, each as users, items and ratings."""
    rows = np.loadtxt(CASES / "ratings" / f"{name}.csv.gz", int, delimiter=",", skiprows=1)
    rows = rows[np.random.default_rng(0).permutation(len(rows))]
    return rows[: int(0.4 * len(rows))].T, rows[int(0.4 * len(rows)) :].T


def scores(shares, truth):
    rmse = np.sqrt(np.mean((shares @ np.arange(1, shares.shape[1] + 1) - truth) ** 2))
    accuracy = np.mean(shares.argmax(1) + 1 == truth)
    loss = -np.log(shares[np.arange(len(truth)), truth - 1]).mean()
    return f"RMSE {rmse:.4f}, accuracy {accuracy:.4f}, log-loss {loss:.4f}"


def myfm(train, test):
    """Its ordered probit of rank 20 with 200 draws, told who rated what."""
    import myfm

    shape = np.maximum(train[:2].max(1), test[:2].max(1)) + 1
    rated = sparse.csr_array((np.ones(train.shape[1]), tuple(train[:2])), tuple(shape))
    blocks = [
        sparse.hstack([sparse.eye(m.shape[0]), m / np.sqrt(np.maximum(m.sum(1), 1))[:, None]])
        for m in (rated, rated.T)
    ]

    def relations(rows):
        return [myfm.RelationBlock(ids, sparse.csr_matrix(b)) for ids, b in zip(rows, blocks)]

    model = myfm.MyFMOrderedProbit(rank=20)
    options = {"n_iter": 200, "n_kept_samples": 195, "group_shapes": [*shape, *shape[::-1]]}
    seconds, _ = timed(model.fit, None, train[2] - 1, X_rel=relations(train), **options)
    predicting, shares = timed(model.predict_proba, None, relations(test))
    print(f"  myFM: {scores(shares, test[2])}; fit {seconds:.1f} s, predict {predicting:.1f} s")
    sys.stdout.flush()


def default(name):
    train, test = movielens(name)
    first, result = timed(qmix.complete, *train)
    predicting, shares = timed(result.predict_proba, *test[:2])
    warm, _ = timed(qmix.complete, *train)
    print(f"{name}\n  qmix: {scores(shares, test[2])}; {result.steps} sweeps", end="; ")
    print(f"fit {first:.1f} s, again {warm:.1f} s, predict {predicting:.1f} s", flush=True)
    if "--no-peer" not in sys.argv and importlib.util.find_spec("myfm"):
        myfm(train, test)


def paper_rows(ratings):
    """The paper's settings, with its accuracy, RMSE and seconds."""
    base, cuts = {"loc": 0.0, "scatter": 0.8}, {"thresholds": STARS[1:] - 0.5}
    gaussian = qmix.Gaussian(**base)
    skew_t = qmix.SkewT(**base, skew=-0.1, df=8.0)
    gh = qmix.GeneralizedHyperbolic(**base, skew=-0.1, lam=-4.0, delta=4.0, gamma=0.3)
    return {
        "exact": (ratings, gaussian, {"exact": True}, (0.4363, 0.9486, 25)),
        "one bit": (ratings > 3, gaussian, {"thresholds": [3.5]}, (0.4217, 0.9659, 110)),
        "five levels": (ratings, gaussian, cuts, (0.4453, 0.9151, 91)),
        "t": (ratings, qmix.StudentT(**base, df=6.0), cuts, (0.4464, 0.9091, 232)),
        "skew t": (ratings, skew_t, cuts, (0.4495, 0.9076, 252)),
        "GH": (ratings, gh, cuts, (0.4510, 0.8892, 312)),
    }


def paper(ridge=1.0):
    """Like the paper, it scores the cell of m for accuracy, and m (held in 1 to 5) for RMSE."""
    train, test = movielens("ml-1m")
    for name, (ratings, noise, options, theirs) in paper_rows(train[2]).items():
        print(f"{name}: the paper has accuracy {theirs[0]}, RMSE {theirs[1]}, {theirs[2]} s")
        models = {"plain": {"fixed": True, "ridge": ridge}, "with priors": {"fixed": True}}
        if name == "GH":
            models["with priors, noise learned"] = {"fixed": "loc"}
        for label, model in models.items():
            settings = {"rank": 2, "family": noise} | model
            seconds, result = timed(qmix.complete, *train[:2], ratings, **settings, **options)
            m = np.clip(result.latent(*test[:2]), 1, 5)
            accuracy, rmse = np.mean(m.round() == test[2]), np.sqrt(np.mean((m - test[2]) ** 2))
            line = f"  {label}: m has accuracy {accuracy:.4f}, RMSE {rmse:.4f}; {seconds:.1f} s"
            if len(result.levels) == 5:
                line += f"; predictions {scores(result.predict_proba(*test[:2]), test[2])}"
            print(line, flush=True)


def simulate(count, users, items, rank, noise, levels=5):
    """Distinct pairs, at random, and their ratings from 1."""
    rng = np.random.default_rng(0)
    pairs = rng.permutation(np.unique(rng.integers(users * items, size=int(1.5 * count))))[:count]
    user, item = (part.astype(np.int32) for part in np.divmod(pairs, items))
    x = noise(rng, count) + 0.4 * (rng.normal(size=users)[user] + rng.normal(size=items)[item])
    for _ in range(rank):
        x += rng.normal(size=users)[user] * rng.normal(size=items)[item] / np.sqrt(rank)
    return np.array([user, item, 1 + np.digitize(x, np.quantile(x, np.arange(1, levels) / levels))])


def families():
    def skewed(rng, count):
        z = rng.wald(1, 0.5, count)
        return 0.75 * z + 0.25 * np.sqrt(z) * rng.normal(size=count)

    for name, noise, right in (
        ("t(2)", lambda rng, count: 0.3 * rng.standard_t(2, count), qmix.StudentT),
        ("skewed", skewed, qmix.NormalInverseGaussian),
    ):
        train, test = np.split(simulate(60_000, 600, 400, 3, noise, 7), [40_000], axis=1)
        for family in (qmix.Gaussian, right):
            shares = qmix.complete(*train, family=family).predict_proba(*test[:2])
            print(f"{name} noise, {family.__name__}: {scores(shares, test[2])}", flush=True)


def scale():
    for count in (10**5, 10**6, 10**7):
        rows = simulate(count, count // 100, count // 250, 10, lambda r, n: r.normal(0, 0.7, n))
        start = time.process_time()
        result = qmix.complete(*rows)
        seconds = time.process_time() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{count:,} ratings: {seconds:.1f} CPU s, {result.steps} sweeps, {peak:.2f} GiB")


if __name__ == "__main__":
    use_one_core()
    describe_machine()
    parts = {name: functools.partial(default, name) for name in ("ml-1m", "ml-100k")}
    parts |= {part.__name__: part for part in (paper, families, scale)}
    for name in [word for word in sys.argv[1:] if word != "--no-peer"] or parts:
        if name in ("ml-1m", "ml-100k", "paper") and not (CASES / "ratings").is_dir():
            print(f"Skipped {name}: set QMIX_CASES to a folder with ratings/ml-1m.csv.gz.")
        else:
            parts[name]()
