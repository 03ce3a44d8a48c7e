"""Mean squared error beside the Cramér-Rao bound, and beside each baseline with as many bits.

    python benchmarks/efficiency.py

Dim 3, a known zero mean, 10,000 rows. A ratio's ± is its simulation error.
"""

import numpy as np
from experiments import draws, show, squared_errors
from experiments.one_bit import apply, closed_forms

import qmix
from qmix import baselines

ROWS, REPEATS, PAIRWISE_REPEATS = 10_000, 400, 60
SCATTER = np.array([[1.0, 0.8, 0.3], [0.8, 1.0, 0.6], [0.3, 0.6, 1.0]])
LAWS = {
    "Gaussian": qmix.Gaussian(loc=np.zeros(3), scatter=SCATTER),
    "t(3)": qmix.StudentT(loc=np.zeros(3), scatter=SCATTER, df=3.0),
}
QUANTIZERS = {
    1: qmix.Quantizer.sign(),
    2: qmix.Quantizer([-1, 0, 1]),
    4: qmix.Quantizer.uniform(4, -3, 3),
}


def ratio(ours, theirs):
    """Of two means over the same repeats."""
    value = np.mean(ours) / np.mean(theirs)
    return f"{value:.3g} ± {np.std(ours - value * theirs) / np.mean(theirs) / len(ours) ** 0.5:.2g}"


def rivals(bits, x, data):
    found = {
        name: apply(f, x) for name, (needs, f) in closed_forms(np.ones(3)).items() if needs == bits
    }
    if bits == 4:
        found["multi-bit"] = apply(
            lambda key, x: baselines.multi_bit(
                baselines.quantize_multi_bit(key, x, abs(x).max(0) / 7)
            ),
            x,
        )
    pairs = [baselines.pairwise(data.take(k), loc=0.0).correlation for k in range(PAIRWISE_REPEATS)]
    return found | {"pairwise": np.array(pairs)}


def main():
    to_bound, to_rivals = [], []
    for name, law in LAWS.items():
        x = draws(law, REPEATS, ROWS)
        for bits, quantizer in QUANTIZERS.items():
            # Signs at the centre say nothing of the tails.
            fixed = {"loc": 0.0} | ({"df": 3.0} if bits == 1 and name != "Gaussian" else {})
            data = quantizer.boxes(quantizer(x))
            fits = qmix.fit_batch(type(law), data, fixed=fixed).model
            bound = qmix.cramer_rao(law, quantizer, ROWS, fixed=list(fixed)).variance
            ours = squared_errors(fits.scatter, SCATTER)
            shares = [
                ((getattr(fits, field) - getattr(law, field)) ** 2)[:, bound[field] > 0]
                / bound[field][bound[field] > 0]
                for field in vars(law)
            ]
            least = np.full(REPEATS, bound.correlation[np.tril_indices(3, -1)].mean())
            to_bound.append(
                [name, bits, ratio(ours, least), ratio(np.hstack(shares).mean(1), np.ones(REPEATS))]
            )
            for rival, estimates in rivals(bits, x, data).items():
                to_rivals.append(
                    [
                        name,
                        bits,
                        rival,
                        ratio(squared_errors(estimates, SCATTER), ours[: len(estimates)]),
                    ]
                )
    show(to_bound, "data", "bits", "correlations over their bound", "all parameters over theirs")
    show(to_rivals, "data", "bits", "baseline", "its error over ours")


if __name__ == "__main__":
    main()
