"""`fit_pmf` on one core. Usage: python benchmarks/pmf.py [speed] [scale] [steps] [ratings]"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import CASES, describe_machine, run_r, timed, use_one_core
from low_rank_cases import errors, latent_class_case, movielens, simulate_classes

import qmix

MOVIELENS = {"ml-1m": (8, 0.1), "ml-100k": (3, 0.5)}


def polca(codes, factors, repeats=2):
    with tempfile.TemporaryDirectory() as folder:
        table, start = Path(folder, "codes.csv"), Path(folder, "start.json")
        pd.DataFrame(codes).add_prefix("x").to_csv(table, index=False)
        start.write_text(json.dumps(factors.tolist()))
        return run_r("polca.R", table, start, repeats)


def stepmix(codes, factors):
    from stepmix.stepmix import StepMix

    class FromStart(StepMix):
        def _initialize_parameters(self, X, random_state):
            super()._initialize_parameters(X, random_state)
            self.weights_ = np.full(self.n_components, 1 / self.n_components)
            self._mm.parameters["pis"] = factors.reshape(-1, self.n_components).T.copy()

    model = FromStart(
        factors.shape[2],
        measurement="categorical_nan",
        abs_tol=1e-6 / len(codes),
        max_iter=20_000,
        progress_bar=0,
        random_state=0,
    )
    seconds, _ = timed(model.fit, codes - 1)
    likelihood = model.score(codes - 1) * len(codes)
    return {"seconds": seconds, "log_likelihood": likelihood, "steps": model.n_iter_}


def race(codes, factors, peers):
    rank = factors.shape[2]
    runs = [timed(qmix.fit_pmf, codes, rank, start=(np.ones(rank), factors)) for _ in range(5)]
    (first, result), warm = runs[0], np.median([seconds for seconds, _ in runs[1:]])
    print(
        f"{codes.shape}, rank {rank}: first call {first:.2f} s, warm {warm:.3f} s, "
        f"{result.steps} steps, log-likelihood {result.log_likelihood:.4f}"
    )
    for peer in peers:
        if other := peer(codes, factors):
            print(
                f"  {peer.__name__}: {other['seconds']:.3f} s, {other['steps']} steps, "
                f"{other['log_likelihood']:.4f}: {other['seconds'] / warm:.0f} times ours"
            )


def speed():
    codes, expected = latent_class_case(CASES / "latent-class" / "synthetic")
    race(codes, np.array(expected["start"]["A"]), [polca, stepmix])
    qmix.fit_pmf(codes, 5)
    seconds, result = timed(qmix.fit_pmf, codes, 5)
    print(f"By default, {len(result.solutions)} starts: {seconds:.2f} s")


def scale():
    for rows, variables, levels, rank, peers in [
        (500, 8, 3, 2, [polca]),
        (5000, 60, 4, 10, [polca]),
        (20_000, 12, 5, 5, []),
        (200_000, 12, 5, 5, []),
        (20_000, 120, 5, 5, []),
    ]:
        start = simulate_classes(1, variables, levels, rank, seed=1)[2]
        race(simulate_classes(rows, variables, levels, rank)[0], start, peers)


def steps():
    ranks = [("carcinoma", 4), ("values", 3), ("gss82", 3), ("gss82", 4), ("election", 3)]
    cases = [
        (name, latent_class_case(CASES / "latent-class" / name)[0], rank, 0, count)
        for name, rank, count in [*((*case, 20) for case in ranks), ("synthetic", 5, 5)]
    ]
    cases.append(("ml-1m", movielens(CASES / "ratings" / "ml-1m.csv.gz")[0], 8, 0.1, 5))
    for name, codes, rank, smoothing, count in cases:
        em, squarem = (
            qmix.fit_pmf(codes, rank, smoothing=smoothing, starts=count, solver=solver).start_steps
            for solver in ("em", "squarem")
        )
        print(f"{name}, rank {rank}: EM {np.median(em):.0f}, SQUAREM {np.median(squarem):.0f}")


def ratings():
    def show(label, pairs):
        print(f"  {label}: " + " / ".join(f"{value:.4f}" for value in np.mean(pairs, 0)))

    for name, (rank, smoothing) in MOVIELENS.items():
        train, test = movielens(CASES / "ratings" / f"{name}.csv.gz")
        counts = [int(np.isfinite(part).sum()) for part in (train, test)]
        print(f"{name}: {len(train)} users, {counts} ratings. RMSE / MAE")
        overall, frame = np.nanmean(train), pd.DataFrame(train)
        show("global mean", [errors(overall, test)])
        show("user mean", [errors(frame.mean(axis=1).fillna(overall).to_numpy()[:, None], test)])
        show("movie mean", [errors(frame.mean().to_numpy(), test)])
        options = {"rank": rank, "smoothing": smoothing, "levels": [1, 2, 3, 4, 5]}
        for solver in ("em", "squarem"):
            fits = [
                qmix.fit_pmf(train, **options, starts=1, key=k, solver=solver) for k in range(10)
            ]
            for method in ("mean", "mode", "median"):
                pairs = [errors(fit.predict(train, method=method), test) for fit in fits]
                show(f"{solver}, {method}, one start", pairs)
        predicted = qmix.fit_pmf(train, **options, starts=10).predict(train, average=True)
        show("squarem, mean, 10 starts averaged", [errors(predicted, test)])


if __name__ == "__main__":
    use_one_core()
    describe_machine()
    for part in (speed, scale, steps, ratings):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
