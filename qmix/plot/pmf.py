"""A picture of the classes of a low-rank PMF."""

import math

import numpy as np

from qmix.models.pmf import LowRankPMF
from qmix.plot.canvas import Axes, Figure, colormaps, literal, new_figure

_MOST_PANELS, _MOST_CLASSES, _MOST_LEVELS = 20, 12, 8


def _draw_factor(axes: Axes, factor: np.ndarray, levels: tuple) -> None:
    labels = [literal(level)[:14] for level in levels]
    if len(levels) > 30:  # too many to tell apart: keep the commonest
        kept = np.argsort(-factor.sum(1))[: _MOST_LEVELS - 1]
        factor = np.vstack([factor[kept], 1 - factor[kept].sum(0)])
        labels = [*(labels[index] for index in kept), "(others)"]
    colors = colormaps["viridis"](np.linspace(0.1, 0.95, len(labels)))
    bars = [
        axes.bar(range(len(shares)), shares, bottom=top - shares, color=color)
        for shares, top, color in zip(factor, factor.cumsum(0), colors)
    ]
    keyed = np.unique(np.linspace(0, len(bars) - 1, _MOST_LEVELS).round().astype(int))[::-1]
    axes.legend(
        [bars[index] for index in keyed],
        [labels[index] for index in keyed],
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        borderaxespad=0,
        handlelength=0.8,
        fontsize="x-small",
        frameon=False,
    )
    axes.set_ylim(0, 1)
    axes.spines[["top", "right"]].set_visible(False)


def classes(result: LowRankPMF) -> Figure:
    """Each variable's probabilities in each class. It shows 20 variables and 12 classes at most."""
    names = (result.names or range(len(result.levels)))[:_MOST_PANELS]
    weights = result.weights[:_MOST_CLASSES]
    lines = math.ceil(len(names) / 4)
    across = math.ceil(len(names) / lines)
    figure = new_figure(max(across * (1.3 + 0.3 * max(len(weights), 4)), 5), 2.1 * lines + 0.7)
    grid = figure.subplots(lines, across, squeeze=False, sharey=True)
    ticks = [f"{k}\n{weight:.0%}" for k, weight in enumerate(weights)]
    for axes, name, factor, levels in zip(grid.flat, names, result.factors, result.levels):
        _draw_factor(axes, factor[:, : len(weights)], levels)
        axes.set_xticks(range(len(weights)), ticks)
        axes.tick_params(labelsize="x-small")
        axes.set_title(literal(name), fontsize="medium")
    for axes in grid.flat[len(names) :]:
        axes.remove()
    is_whole = len(names) == len(result.levels) and len(weights) == result.rank
    figure.suptitle(
        f"Levels in each of {result.rank} classes" + " (the first few)" * (not is_whole)
    )
    figure.supxlabel("class and its weight", fontsize="medium")
    figure.supylabel("probability", fontsize="medium")
    return figure
