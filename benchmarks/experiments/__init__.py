"""What the paper's experiments share."""

import itertools

import jax
import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

import qmix

GH_SHAPE = {"lam": -0.5, "delta": 2.0, "gamma": 2.0}


def paper_laws(dim, seed, df=5.0):
    """loc ~ U(0, 1), skew ~ U(0, 2), and scatter = V V' for a standard normal V."""
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(dim, dim))
    base = {"loc": rng.random(dim), "scatter": root @ root.T}
    skew = 2 * rng.random(dim)
    return {
        "gaussian": qmix.Gaussian(**base),
        "t": qmix.StudentT(**base, df=df),
        "skew-t": qmix.SkewT(**base, skew=skew, df=df),
        "gh": qmix.GeneralizedHyperbolic(**base, skew=skew, **GH_SHAPE),
    }


def regular_seeds(dim, count):
    """The first draws whose scatter, as a correlation, has no eigenvalue under 0.05.

    V V' is often nearly singular, and then the maximum is on the boundary and no bound applies.
    """

    def is_regular(seed):
        return np.linalg.eigvalsh(paper_laws(dim, seed)["gaussian"].correlation)[0] > 0.05

    return list(itertools.islice(filter(is_regular, itertools.count()), count))


def draws(law, repeats, rows, seed=0):
    return np.asarray(law.sample(jax.random.key(seed), repeats * rows)).reshape(repeats, rows, -1)


def squared_errors(matrices, truth):
    """For each estimate, the mean over pairs. A covariance is first made a correlation."""
    deviation = np.sqrt(np.abs(np.diagonal(matrices, axis1=-2, axis2=-1)) + 1e-12)
    correlation = np.clip(matrices / deviation[..., None] / deviation[..., None, :], -1, 1)
    return ((correlation - truth)[..., *np.tril_indices(len(truth), -1)] ** 2).mean(-1)


def show(rows, *headers):
    print(tabulate(rows, headers, "github", floatfmt=".3g"), end="\n\n", flush=True)


def panels(count):
    lines, across = -(-count // 2), min(count, 2)
    size = (max(3.2 * across + 1.6, 6), 3.2 * lines + 0.4)
    figure = Figure(figsize=size, layout="constrained", dpi=100)
    return figure, figure.subplots(lines, across, squeeze=False).ravel()


def draw_lines(axes, x, lines, **labels):
    for name, values in lines.items():
        style = "k--" if "bound" in name else "o-"
        axes.plot(x, values, style, label=name, markersize=3.5)
    axes.set(yscale="log", **labels)
    axes.spines[["top", "right"]].set_visible(False)
