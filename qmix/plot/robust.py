"""A picture of a robust factorization."""

from typing import Any

import numpy as np

from qmix.models.robust import Factorization
from qmix.models.robust.fit import as_matrix
from qmix.plot.canvas import Axes, Figure, colormaps, draw_trace, new_figure


def _draw_matrix(axes: Axes, matrix: np.ndarray, title: str, colors: str, limits: Any) -> None:
    is_oblong = max(matrix.shape) > 2 * min(matrix.shape)
    palette = colormaps[colors].with_extremes(bad="#9db8d6")
    image = axes.imshow(
        matrix, palette, aspect="auto" if is_oblong else "equal", interpolation="nearest"
    )
    image.set_clim(*limits)
    axes.set_title(title)
    axes.figure.colorbar(image, ax=axes, shrink=0.8)


def _draw_noise(axes: Axes, result: Factorization, residuals: np.ndarray) -> None:
    """Tail shares on log axes, where components of any widths can be seen together."""
    sizes, noise = np.sort(np.abs(residuals[np.isfinite(residuals)])), result.noise
    least = max(sizes[len(sizes) // 10], noise.components.sigma.min() / 100)
    grid = np.geomspace(least, max(sizes[-1], 100 * least), 200)
    beyond = 1 - np.searchsorted(sizes, grid) / len(sizes)
    axes.loglog(grid, beyond, color="#b8c9dc", linewidth=4, label="residuals")
    parts = noise.weights * noise.components.tail(grid[:, None])
    axes.loglog(grid, parts.sum(1), color="#b2341f", label="fitted mixture")
    for part, p, weight in zip(parts.T, noise.components.p, noise.weights):
        axes.loglog(grid, part, "--", linewidth=0.9, label=f"p = {p:g}, weight {weight:.2g}")
    axes.set(xlabel="size", ylabel="share of entries above it", title="Noise")
    axes.set_ylim(0.5 / len(sizes), 1.5)
    axes.legend(fontsize="small", frameon=False, loc="lower left")
    axes.spines[["top", "right"]].set_visible(False)


def factorization(result: Factorization, matrix: Any) -> Figure:
    """The matrix with its gaps in blue, the fit, the outlier map, the noise and the trace."""
    matrix, low_rank = as_matrix(matrix), result.low_rank
    if matrix.shape != low_rank.shape:
        raise ValueError(f"The matrix has shape {matrix.shape}, but the fit has {low_rank.shape}.")
    figure = new_figure(11, 6.4)
    top, bottom = figure.subfigures(2, 1)  # pyright: ignore
    panels, limits = top.subplots(1, 3), np.quantile(low_rank, [0.005, 0.995])
    _draw_matrix(panels[0], matrix, "Observed", "gray", limits)
    _draw_matrix(panels[1], low_rank, f"Rank {result.rank}", "gray", limits)
    _draw_matrix(panels[2], result.outliers, "Probability of an outlier", "Reds", (0, 1))
    panels = bottom.subplots(1, 2)
    _draw_noise(panels[0], result, matrix - low_rank)
    draw_trace(panels[1], result)
    return figure
