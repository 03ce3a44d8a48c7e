"""What all pictures share."""

import io

import numpy as np

from qmix.estimation.outcome import Outcome
from qmix.estimation.result import Fit

try:
    from matplotlib import colormaps as colormaps
    from matplotlib.axes import Axes as Axes
    from matplotlib.figure import Figure as Figure
    from matplotlib.figure import SubFigure as SubFigure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("Plots need matplotlib: pip install matplotlib") from error


def literal(text: object) -> str:
    """Dollar signs would turn a name into a formula."""
    return str(text).replace("$", r"\$")


class _ShownFigure(Figure):
    """A notebook shows a plain figure only once pyplot has drawn something."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def new_figure(width: float, height: float) -> Figure:
    return _ShownFigure(figsize=(width, height), layout="constrained", dpi=130)


def draw_trace(axes: Axes, fit: Outcome) -> None:
    axes.plot(np.arange(1, len(fit.trace) + 1), fit.trace, "o-", markersize=3.5, color="#31577f")
    climbed = "log-likelihood" if isinstance(fit, Fit) else "objective"
    axes.set(xlabel="accepted step", ylabel=climbed, title=f"Convergence: {fit.status}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)


def trace(fit: Outcome) -> Figure:
    """Any result's objective after each accepted step. It jumps where a `Fit` raised its points."""
    figure = new_figure(5, 3.5)
    draw_trace(figure.subplots(), fit)
    return figure
