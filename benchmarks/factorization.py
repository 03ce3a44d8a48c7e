"""`factorize` on one core.

Usage: python benchmarks/factorization.py [noises] [images] [speed] [scale]
`images` also draws docs/factorization.png. The peers are scikit-image's pictures and TensorLy.
"""

import sys
import warnings

import numpy as np
from common import ROOT, describe_machine, timed, use_one_core
from low_rank_cases import (
    HAND_PICKED,
    NOISES,
    noisy_matrix,
    relative_error,
    spoiled,
    truncated_svd,
)

import qmix

PLAIN = {"penalty": 0, "corrected": False}


def noises():
    print("Median of 1000 x relative squared error over 30 matrices [those under 1e-8]")
    for noise in NOISES:
        shapes, penalty = HAND_PICKED[noise]
        settings = {
            "L2": PLAIN | {"shapes": 2},
            "L1": PLAIN | {"shapes": 1},
            "Gaussians": PLAIN | {"shapes": (2, 2, 2)},
            "hand-picked": PLAIN | {"shapes": shapes, "penalty": penalty},
            "default": {},
        }
        cases, cells = [noisy_matrix(noise, seed) for seed in range(30)], []
        for name, options in settings.items():
            errors = [relative_error(qmix.factorize(y, 4, **options).low_rank, x) for y, x in cases]
            cells.append(f"{name} {1000 * np.median(errors):.1f} [{np.less(errors, 1e-8).sum()}]")
        print(f"{noise}: {', '.join(cells)}", flush=True)


def psnr(estimate, image):
    return -10 * np.log10(np.mean((np.clip(estimate, 0, 1) - image) ** 2))


def draw_comparison(image, observed, estimates, outliers):
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    panels = {"Original": image, "Observed (gaps in blue)": observed}
    panels |= {f"{name}: {psnr(fit, image):.1f} dB": fit for name, fit in estimates.items()}
    panels["factorize: outlier map"] = outliers
    figure = Figure(figsize=(8.4, 6), layout="constrained", dpi=100)
    for axes, (title, pixels) in zip(figure.subplots(2, 3).flat, panels.items()):
        palette = colormaps["gray"].with_extremes(bad="black" if pixels is outliers else "#9db8d6")
        axes.imshow(pixels, palette, vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(title, fontsize="medium")
        axes.set_axis_off()
    figure.savefig(ROOT / "docs" / "factorization.png")


def images():
    from skimage import data

    cases = {
        "brick": (data.brick()[:256, :256] / 255, 20),
        "camera": (data.camera()[::2, ::2] / 255, 20),
        "faces": (data.lfw_subset()[:100].reshape(100, -1), 15),
    }
    for name, (image, rank) in cases.items():
        observed = spoiled(image)
        result = qmix.factorize(observed, rank)
        estimates = {
            "Truncated SVD": truncated_svd(observed, rank),
            "L1 factorization": qmix.factorize(observed, rank, shapes=1, **PLAIN).low_rank,
            "factorize": result.low_rank,
        }
        scores = ", ".join(f"{method} {psnr(fit, image):.1f}" for method, fit in estimates.items())
        print(f"{name}, {image.shape}, rank {rank}, PSNR in dB: {scores}", flush=True)
        if name == "brick":
            draw_comparison(image, observed, estimates, result.outliers)


def tensorly_pca(matrix):
    from tensorly.decomposition import robust_pca

    # The usual weight, doubled since TensorLy counts the nuclear norm once for each axis.
    options = {"reg_E": 2 / np.sqrt(max(matrix.shape)), "verbose": 0}
    return robust_pca(np.nan_to_num(matrix), np.isfinite(matrix).astype(float), **options)[0]


def race(noise, shape, rank, peer=None):
    matrix, truth = noisy_matrix(noise, 0, shape, rank)
    (first, _), (warm, result) = (timed(qmix.factorize, matrix, rank) for _ in range(2))
    print(
        f"{noise}, {shape}, rank {rank}: first call {first:.1f} s, warm {warm:.2f} s, "
        f"{result.steps} steps, relative error {relative_error(result.low_rank, truth) ** 0.5:.2g}",
        flush=True,
    )
    if peer:
        seconds, estimate = timed(peer, matrix)
        error = relative_error(estimate, truth) ** 0.5
        print(f"  TensorLy: {seconds:.2f} s, error {error:.2g}: {seconds / warm:.1f} times ours")


def speed():
    race("mix 1", (200, 100), 4, tensorly_pca)
    race("mix 1", (2000, 500), 10, tensorly_pca)


def scale():
    race("mix 1", (20_000, 500), 10)


if __name__ == "__main__":
    use_one_core()
    describe_machine()
    warnings.simplefilter("ignore", qmix.FitWarning)  # the plain fits may creep on for long
    for part in (noises, images, speed, scale):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
