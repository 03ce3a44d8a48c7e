"""Pictures of a fit."""

import math

import numpy as np

from qmix.data.boxes import Boxes
from qmix.estimation.margins import Margin, margins
from qmix.estimation.result import Fit
from qmix.families.names import name_of
from qmix.plot.canvas import Axes, Figure, SubFigure, draw_trace, literal, new_figure

_MOST_PANELS = 30
_MOST_ANNOTATED = 10


def _names(fit: Fit) -> list[str]:
    return [literal(name) for name in fit.names or range(fit.model.dim)]


def _draw_margin(axes: Axes, margin: Margin, name: str) -> None:
    position = np.arange(len(margin.labels))
    axes.bar(position, margin.observed, color="#b8c9dc", label="observed")
    axes.plot(
        position,
        margin.fitted,
        "o-",
        color="#b2341f",
        markersize=3.5,
        linewidth=0.8,
        label="fitted",
    )
    labels = [literal(label) for label in margin.labels]
    every = math.ceil(len(labels) / 9)
    is_long = sum(map(len, labels[::every])) > 28
    axes.set_xticks(
        position[::every],
        labels[::every],
        rotation=45 * is_long,
        ha="right" if is_long else "center",
    )
    axes.margins(y=0.25)  # room for the legend
    axes.set_title(name, fontsize="medium")
    axes.tick_params(labelsize="small")
    axes.spines[["top", "right"]].set_visible(False)


def _panel_grid(fit: Fit) -> tuple[int, int]:
    panels = min(fit.model.dim, _MOST_PANELS)
    lines = math.ceil(panels / 5)
    return lines, math.ceil(panels / lines)


def _draw_shares(figure: Figure | SubFigure, fit: Fit, data: Boxes) -> None:
    grid = figure.subplots(*_panel_grid(fit), squeeze=False)
    shown = range(min(fit.model.dim, _MOST_PANELS))
    for axes, margin, name in zip(grid.flat, margins(fit, data, shown), _names(fit)):
        _draw_margin(axes, margin, name)
    for axes in grid.flat[len(shown) :]:
        axes.remove()
    for axes in grid[:, 0]:
        axes.set_ylabel("share of rows")
    grid[0, 0].legend(fontsize="small", frameon=False)
    rest = f" (first {len(shown)} columns)" if len(shown) < fit.model.dim else ""
    figure.suptitle(f"Observed shares and the {name_of(type(fit.model))} fit{rest}")


def _draw_correlation(axes: Axes, fit: Fit) -> None:
    matrix, names = fit.model.correlation, _names(fit)
    image = axes.imshow(matrix, vmin=-1, vmax=1, cmap="RdBu_r")
    ticks = range(0, len(names), math.ceil(len(names) / 30))
    labels, size = [names[j] for j in ticks], "small" if len(names) <= 15 else "xx-small"
    axes.set_xticks(ticks, labels, rotation=60, ha="right", rotation_mode="anchor", fontsize=size)
    axes.set_yticks(ticks, labels, fontsize=size)
    if len(names) <= _MOST_ANNOTATED:
        for (i, j), value in np.ndenumerate(matrix):
            color = "white" if abs(value) > 0.6 else "black"
            axes.text(
                j, i, f"{value:.2f}", ha="center", va="center", color=color, fontsize="x-small"
            )
    axes.set_title("Correlation")
    axes.figure.colorbar(image, ax=axes, shrink=0.8)


def shares(fit: Fit, data: Boxes) -> Figure:
    """Each column's observed against fitted cell shares. Exact values are put in bins."""
    lines, across = _panel_grid(fit)
    figure = new_figure(max(2.8 * across, 5), 2.6 * lines + 0.8)
    _draw_shares(figure, fit, data)
    return figure


def correlation(fit: Fit) -> Figure:
    """The fitted correlation matrix."""
    figure = new_figure(6, 5)
    _draw_correlation(figure.subplots(), fit)
    return figure


def overview(fit: Fit, data: Boxes) -> Figure:
    """The shares, the correlation and the trace in one figure."""
    lines, across = _panel_grid(fit)
    heights = [2.6 * lines + 0.8, 4.2 if fit.model.dim > 1 else 2.6]
    figure = new_figure(max(2.6 * across, 9 if fit.model.dim > 1 else 6), sum(heights))
    top, bottom = figure.subfigures(2, 1, height_ratios=heights)  # pyright: ignore
    _draw_shares(top, fit, data)
    panels = bottom.subplots(1, min(fit.model.dim, 2), squeeze=False)[0]
    if fit.model.dim > 1:
        _draw_correlation(panels[0], fit)
    draw_trace(panels[-1], fit)
    return figure
