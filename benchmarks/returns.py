"""Exact heavy-tailed rows (EuStockMarkets, 1,859 by 4), warm on one core, beside the peers.

    python benchmarks/returns.py

The t law's peer is R's MASS::cov.trob. The others' is normix, which needs Python 3.12 or later.
"""

import importlib.util
import sys

import jax
import numpy as np
from common import CASES, describe_machine, run_r, timed, use_one_core

import qmix

PATH = CASES / "real" / "eustock" / "data.csv"


def by_normix(name, x):
    if importlib.util.find_spec("normix") is None:
        return print("Skipped normix: it is not installed.")
    with jax.enable_x64(True):
        family = getattr(importlib.import_module("normix"), name)
        options = {"tol": 1e-7, "max_iter": 100, "e_step_backend": "cpu", "m_step_backend": "cpu"}
        runs = [timed(lambda: family.default_init(x).fit(x, **options)) for _ in range(3)]
        height = float(jax.vmap(runs[0][1].model.log_prob)(x).sum())
    return {"seconds": min(run[0] for run in runs), "log_likelihood": height}


if __name__ == "__main__":
    if not PATH.exists():
        sys.exit(f"Skipped: {PATH} is absent.")
    use_one_core()
    describe_machine()
    data = qmix.read(PATH)
    for family, peer in (
        (qmix.StudentT, lambda: run_r("cov_trob.R", PATH)),
        (qmix.SkewT, lambda: by_normix("NormalInverseGamma", data.lower)),
        (qmix.NormalInverseGaussian, lambda: by_normix("NormalInverseGaussian", data.lower)),
    ):
        seconds, fits = zip(*(timed(qmix.fit, family, data) for _ in range(11)))
        ours = np.median(seconds)
        print(f"{family.__name__}: {ours:.3f} s, log-likelihood {fits[0].log_likelihood:.4f}")
        if found := peer():
            print(
                f"  the peer: {found['seconds']:.3f} s, {found['seconds'] / ours:.1f} times ours, "
                f"log-likelihood {found['log_likelihood']:.4f}"
            )
