"""The status of a fit, and the notes that explain it."""

import numpy as np

from qmix.ecm.structure import Factor
from qmix.estimation.climb import Summit
from qmix.estimation.identify import list_columns
from qmix.estimation.information import involved
from qmix.estimation.outcome import Status
from qmix.estimation.subspace import Vectors


def _boundaries(summit: Summit) -> list[str]:
    setup = summit.point.chart.setup
    shapes, notes = setup.shape_chart, []
    if summit.is_spike:
        notes.append(
            "The likelihood is unbounded: the density grows a spike on an exact row, and this fit "
            "is degenerate. Give the rows their rounding cells, or hold the shape."
        )
    for name, side in zip(shapes.free, summit.limits):
        if side:
            end = "high" if side > 0 else "low"
            label = (
                f"{shapes.anchor} {name}" if shapes.anchor and shapes.shapes[name].scaling else name
            )
            meaning = shapes.family.limit_notes.get((name, end), "")
            limit = shapes.shapes[name].limits[int(side > 0)]
            notes.append(
                f"The likelihood is greatest at the {end} limit of {label}, which is set to "
                f"{limit:g}. {meaning}".strip()
            )
    if summit.resting.any():
        resting = np.flatnonzero(summit.resting)
        advice = " Try fewer factors." * (setup.structure != Factor(1))
        notes.append(
            f"The likelihood is greatest where the factors explain all of "
            f"{list_columns(setup.data.names, resting)} (a Heywood case).{advice}"
        )
    if summit.singular is not None:
        columns = np.flatnonzero(np.abs(summit.singular) > 0.05)
        listed = list_columns(setup.data.names, columns)
        cause = (
            f"{listed} depend perfectly on each other"
            if len(columns) > 1
            else f"the scale of {listed} runs off"
        )
        notes.append(f"The likelihood is greatest at a singular scatter: {cause}.")
    return notes


def judge(summit: Summit, flat: Vectors, accuracy: float) -> tuple[Status, list[str]]:
    chart = summit.point.chart
    faults, boundaries = list(chart.setup.faults), _boundaries(summit)
    ridge = []
    if len(flat):
        labels = np.array(chart.labels())[involved(summit.point, flat)].tolist()
        listed = ", ".join(labels[:20]) + (
            f" and {len(labels) - 20} more" if len(labels) > 20 else ""
        )
        hint = " Hold some with fixed=, or fit a simpler family."
        if any(label.startswith("coef") for label in labels):
            hint = " The covariates may separate the responses perfectly."
        ridge = [f"The data cannot determine these parameters: {listed}.{hint * (not faults)}"]
    unfinished = []
    if not summit.finished:
        unfinished = ["The climb ran out of steps before it reached a maximum."]
    elif summit.integration_error > accuracy and summit.singular is None:
        unfinished = [
            f"The integration error is {summit.integration_error:.2g} standard errors with the "
            f"most points allowed, and {accuracy:g} was asked for."
        ]
    causes: list[tuple[Status, list[str]]] = [
        ("not_identified", faults),
        ("boundary", boundaries),
        ("not_identified", ridge),
        ("max_steps", unfinished),
    ]
    found: list[Status] = [status for status, notes in causes if notes]
    return found[0] if found else "converged", [note for _, notes in causes for note in notes]
