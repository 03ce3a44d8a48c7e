"""Hides a tenth of the 25 bfi items and predicts them, beside gcimpute if that is installed.

python benchmarks/imputation.py
"""

import sys

import numpy as np
from common import CASES, describe_machine, timed

import qmix


def by_qmix(codes):
    data = qmix.Ordinal(codes)
    fit = qmix.fit(qmix.Gaussian, data)
    shares = fit.level_probabilities(data)
    means = [shares[j] @ labels for j, labels in enumerate(fit.levels)]
    medians = [
        np.take(labels, (shares[j].cumsum(1) < 0.5).sum(1)) for j, labels in enumerate(fit.levels)
    ]
    return {"qmix, mean level": np.transpose(means), "qmix, median level": np.transpose(medians)}


def by_gcimpute(codes):
    np.round_ = np.round  # gcimpute 0.0.4 predates NumPy 2
    try:
        from gcimpute.gaussian_copula import GaussianCopula
    except ImportError as error:
        print(f"Skipped gcimpute: {error}")
        return {}
    return {"gcimpute": GaussianCopula().fit_transform(codes, ordinal=list(range(codes.shape[1])))}


def main():
    describe_machine()
    path = CASES / "real" / "bfi_25" / "data.csv"
    if not path.exists():
        sys.exit(f"Skipped: {path} is absent. Set QMIX_CASES.")
    truth = np.genfromtxt(path, delimiter=",", skip_header=1)
    for seed in range(3):
        hidden = (np.random.default_rng(seed).random(truth.shape) < 0.1) & ~np.isnan(truth)
        for method in (by_qmix, by_gcimpute):
            seconds, predictions = timed(method, np.where(hidden, np.nan, truth))
            for label, predicted in predictions.items():
                error = (predicted - truth)[hidden]
                rmse, mae = np.sqrt(np.mean(error**2)), np.mean(np.abs(error))
                print(
                    f"seed {seed} | {label} | RMSE {rmse:.4f} | MAE {mae:.4f} | {seconds:.1f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
