"""Sparse recovery beside skglm's cross-validated L1 fit, on one core.

python benchmarks/sparse.py [speed] [matrices] [paper] [large]
"""

import resource
import sys
import time
import warnings

import numpy as np
from common import describe_machine, use_one_core
from scipy import fft, signal, sparse

import qmix

SIGN = qmix.Quantizer.sign()
LEVELS = (0, -5, -10)
PAPER = {
    qmix.Gaussian: (0.822, 0.549, 0.290),
    qmix.StudentT: (0.840, 0.568, 0.303),
    qmix.SkewT: (0.889, 0.770, 0.524),
    qmix.GeneralizedHyperbolic: (0.892, 0.772, 0.541),
}


def timed(function, *arguments):
    """CPU seconds, which on one core are the wait less what other programs took."""
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def correlated(rho):
    def change(matrix, rng):
        matrix[:, 0] /= np.sqrt(1 - rho**2)
        return np.ascontiguousarray(signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], matrix))

    return change


def uneven(matrix, rng):
    columns = matrix.shape[1]
    scales = np.exp(rng.uniform(-1.5, 1.5, columns))
    return (matrix + rng.normal(0.3, 0.3, columns)) * scales / np.sqrt(np.mean(scales**2))


def one_bit(seed, snr, change=None, shape=(3000, 1000), nonzeros=30):
    """Signs of a unit signal's measurements, in skewed heavy-tailed noise."""
    rng = np.random.default_rng(seed)
    rows, columns = shape
    matrix = rng.standard_normal(shape)
    truth, support = np.zeros(columns), rng.choice(columns, nonzeros, replace=False)
    truth[support] = rng.standard_normal(nonzeros)
    truth /= np.linalg.norm(truth)
    z = rng.wald(1, 4, rows)
    noise = 10 ** (-snr / 20) / 1.25 * (1.5 * z + np.sqrt(z) * rng.standard_normal(rows))
    matrix = change(matrix, rng) if change else matrix
    return matrix, SIGN(matrix @ truth + noise), truth


def cosine(estimate, truth):
    return estimate @ truth / (np.linalg.norm(estimate) * np.linalg.norm(truth) + 1e-300)


def ours(matrix, codes, **options):
    return qmix.recover_sparse(matrix, SIGN.boxes(codes), **options).signal


def peer(matrix, codes, standardize=False, folds=5):
    """A warm-started path on each fold, which stops as soon as the held-out loss rises."""
    from skglm import SparseLogisticRegression

    scale = matrix.std(0) if standardize else 1.0
    design, signs = (matrix - matrix.mean(0)) / scale, 2.0 * codes - 1
    fold = np.arange(len(signs)) % folds
    parts = [
        (
            np.asfortranarray(design[fold != k]),
            signs[fold != k],
            design[fold == k],
            signs[fold == k],
        )
        for k in range(folds)
    ]
    models = [SparseLogisticRegression(tol=1e-4, warm_start=True) for _ in parts]
    largest = np.abs(signs @ design).max() / (2 * len(signs))
    best, chosen = np.inf, largest
    for alpha in largest * 0.7 ** np.arange(1, 20):
        loss = 0.0
        for model, (x, y, held_x, held_y) in zip(models, parts):
            model.set_params(alpha=alpha).fit(x, y)
            loss += np.logaddexp(0, -held_y * (held_x @ model.coef_[0] + model.intercept_)).sum()
        if loss > best:
            break
        best, chosen = loss, alpha
    return SparseLogisticRegression(alpha=chosen, tol=1e-4).fit(design, signs).coef_[0] / scale


def compare(label, methods, seeds, *arguments, **options):
    records = []
    for seed in range(seeds):
        matrix, codes, truth = one_bit(seed, *arguments, **options)
        runs = [timed(method, matrix, codes) for method in methods.values()]
        records.append([(cosine(found, truth), seconds) for seconds, found in runs])
    cosines, seconds = np.mean(records, 0)[:, 0], np.median(records, 0)[:, 1]
    cells = (f"{name} {c:.3f} in {s:.3f} s" for name, c, s in zip(methods, cosines, seconds))
    print(f"{label:34}", " | ".join(cells), flush=True)


def speed():
    first = one_bit(99, 0)[:2]
    print(f"first call: qmix {timed(ours, *first)[0]:.1f} s, skglm {timed(peer, *first)[0]:.1f} s")
    for snr in LEVELS:
        compare(f"independent, {snr} dB", {"qmix": ours, "skglm": peer}, 10, snr)


def matrices():
    both = {"qmix": ours, "skglm": peer}
    for snr in LEVELS:
        compare(f"correlation 0.8, {snr} dB", both, 10, snr, correlated(0.8))
    scaled = both | {"skglm, standardized": lambda *data: peer(*data, standardize=True)}
    for snr in LEVELS:
        compare(f"unequal scales and means, {snr} dB", scaled, 5, snr, uneven)
    compare("1000 x 500, correlation 0.95, 5 dB", both, 5, 5, correlated(0.95), (1000, 500), 15)
    compare("500 x 5000, 10 dB", both, 5, 10, shape=(500, 5000), nonzeros=10)
    compare("1000 x 500, 250 nonzeros, 5 dB", both, 5, 5, shape=(1000, 500), nonzeros=250)
    compare("60 x 20, 10 dB", both, 30, 10, shape=(60, 20), nonzeros=3)


def paper():
    """The L1 fit at 0.01 a row. As in the paper there is no intercept, but in the last line."""
    for family, intercept in [*((family, False) for family in PAPER), (qmix.Gaussian, True)]:

        def fit(matrix, codes, family=family, intercept=intercept):
            return ours(matrix, codes, family=family, penalty=30.0, intercept=intercept)

        for snr, published in zip(LEVELS, PAPER[family]):
            name = f"paper {published:.3f}, qmix" + " with an intercept" * intercept
            compare(f"{family.__name__}, {snr} dB", {name: fit}, 10, snr)


def large():
    """Four bits, 1% of the entries nonzero, and a quarter as many measurements as entries."""
    quantizer = qmix.Quantizer.uniform(4, -3, 3)
    for columns in 2**16, 2**18:
        rng, rows = np.random.default_rng(0), columns // 4
        kept, flips = rng.choice(columns, rows, replace=False), rng.choice([-1, 1], columns)

        def forward(x, kept=kept, flips=flips):
            return fft.dct(flips * x, norm="ortho")[kept]

        def adjoint(y, kept=kept, flips=flips):
            return flips * fft.idct(np.bincount(kept, y, len(flips)), norm="ortho")

        entries = sparse.random_array(
            (rows, columns), density=12 / rows, rng=rng, data_sampler=rng.standard_normal
        ).tocsr()
        truth = rng.standard_normal(columns) * (rng.random(columns) < 0.01)
        for name, matrix, image in (
            ("cosine transform", (forward, adjoint), forward(truth)),
            ("sparse, 12 a column", entries, entries @ truth),
        ):
            codes = quantizer(image / image.std() + 0.1 * rng.standard_normal(rows))
            seconds, result = timed(qmix.recover_sparse, matrix, quantizer.boxes(codes))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print(
                f"{name}, {columns:,} columns: cosine {cosine(result.signal, truth):.4f}, "
                f"{result.steps} passes, {seconds:.1f} s, peak so far {peak:.2f} GiB",
                flush=True,
            )


if __name__ == "__main__":
    use_one_core()
    describe_machine()
    warnings.filterwarnings("ignore", message=".*faster on contiguous")
    for part in speed, matrices, paper, large:
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
