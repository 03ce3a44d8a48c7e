"""When to stop sweeping. Expectation propagation is no ascent, so the best sweep is watched."""

import contextlib

import numpy as np

from qmix.estimation.outcome import Status
from qmix.estimation.progress import Progress
from qmix.models.ratings.data import Ratings
from qmix.models.ratings.propagate import Propagation, Settings
from qmix.models.ratings.start import Start

MAX_SWEEPS = 300
_TOLERANCE = 2e-4
"""The gain in a sweep, for each rating, that no longer counts."""
_PATIENCE = 8


def _has_settled(trace: list[float], tolerance: float) -> bool:
    """No gain in two sweeps. A slight fall is no loss: priors that shrink remove some optimism."""
    if len(trace) < 4:
        return False
    gain = max(trace[-2:]) - min(trace[-3:-1])
    is_steady = gain < 2 * tolerance and float(np.ptp(trace[-3:])) < 20 * tolerance
    return is_steady or int(np.argmax(trace)) < len(trace) - _PATIENCE


def _sweep(state: Propagation, bar: Progress) -> float:
    try:
        with np.errstate(all="ignore"):
            return state.sweep(bar)
    except ValueError:  # how LAPACK's callers report a NaN
        return np.nan


def converge(
    data: Ratings, start: Start, settings: Settings, progress: bool | None
) -> tuple[Propagation, list[float], Status, list[str]]:
    """The last state, the trace, the status and its notes."""
    trace: list[float] = []
    tolerance = max(_TOLERANCE * len(data.user), 0.05) / (1 if settings.ridge is None else 4)
    with contextlib.closing(Progress(progress, trace)) as bar:
        state, is_finite = Propagation(data, start, settings), True
        while is_finite and not _has_settled(trace, tolerance):
            if len(trace) == MAX_SWEEPS:
                note = f"The fit was still moving after {MAX_SWEEPS} sweeps. Try a lower rank."
                return state, trace, "max_steps", [note]
            trace.append(_sweep(state, bar))
            is_finite = np.isfinite(trace[-1])
        if is_finite and trace[-1] > max(trace) - 100 * tolerance:
            return state, trace, "converged", []
        if not is_finite:
            del trace[-2:]  # the harm may be from the end of the sweep before
        if not trace:
            raise ValueError("The fit broke down at once. Check the scale of the given noise.")

        # Sweeps repeat exactly, and a copy of every state would double the memory.
        del state, trace[np.argmax(trace) + 1 :]
        state = Propagation(data, start, settings)
        for _ in trace:
            _sweep(state, bar)
    note = f"Sweep {len(trace)} was the best, and was kept."
    if is_finite:
        return state, trace, "converged", [note]
    return state, trace, "max_steps", [f"The sweeps became unstable. {note} Try a lower rank."]
