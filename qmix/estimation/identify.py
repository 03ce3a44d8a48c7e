"""What the layout of the data says cannot be estimated, before any fitting."""

from collections.abc import Sequence

import numpy as np

from qmix.data.boxes import Boxes
from qmix.data.checks import column_label
from qmix.ecm.constraints import Held
from qmix.families.parameters import Values


def list_columns(names: Sequence[str] | None, columns: Sequence[int] | np.ndarray) -> str:
    labels = [column_label(names, int(j)) for j in columns]
    return ", ".join(labels[:12]) + (f" and {len(labels) - 12} more" if len(labels) > 12 else "")


def empty_columns(data: Boxes, values: Values, held: Held) -> tuple[np.ndarray, list[str]]:
    """The columns that cannot be fitted, because no entry is seen or one value fits every entry."""
    unseen = data.is_missing.all(0)
    floor, ceiling = data.lower.max(0, initial=-np.inf), data.upper.min(0, initial=np.inf)
    # Cells that only touch share no value, since the upper end of a cell is open.
    touches = ((data.upper == ceiling) & ~data.is_exact).any(0)
    constant = (floor < ceiling) | ((floor == ceiling) & ~touches)
    can_reach = ~held["loc"] | ((floor <= values["loc"]) & (values["loc"] <= ceiling))
    open_ended = ~held["loc"] & (np.isinf(floor) | np.isinf(ceiling))
    runs_off = (can_reach & ~np.diagonal(held["scatter"])) | open_ended
    constant &= (runs_off | data.is_ordinal) & ~unseen
    unseen &= ~(held["loc"] & held["scatter"].all(0))
    notes = [
        f"{problem} {list_columns(data.names, np.flatnonzero(columns))}. Such a column is left "
        "out of the likelihood, and its estimates are placeholders."
        for problem, columns in (
            ("No value is observed in", unseen),
            ("One constant value fits every row of", constant),
        )
        if columns.any()
    ]
    return unseen | constant, notes


def unseen_pairs(data: Boxes, held: Held) -> list[str]:
    seen = (~data.is_missing).astype(np.float32)
    pairs = np.argwhere(np.triu((seen.T @ seen == 0) & ~held["scatter"], 1))
    names = data.names or range(data.dim)
    listed = ", ".join(f"({names[i]}, {names[j]})" for i, j in pairs[:12])
    more = f" and {len(pairs) - 12} more" if len(pairs) > 12 else ""
    note = (
        f"These pairs of columns are never seen together, so their correlation is unknown: {listed}"
    )
    return [f"{note}{more}."] if len(pairs) else []


def too_few_rows(data: Boxes, held: Held) -> list[str]:
    rows = max(data.rows, data.weights.sum())
    columns = int((~held["scatter"]).any(0).sum())
    off_diagonal = (~held["scatter"] & ~np.eye(data.dim, dtype=bool)).any()
    regressors = sum(
        int((~held[name]).reshape(-1, data.dim).any(1).sum())
        for name in ("loc", "coef")
        if name in held
    )
    needed = regressors + (columns if off_diagonal else min(columns, 1))
    if rows >= needed:
        return []
    return [
        f"There are too few rows: {rows:g}, where {data.dim} columns need at least {needed}. "
        "The estimates are only a start."
    ]


def too_few_cells(data: Boxes, count: int, extras: Sequence[str]) -> list[str]:
    """A table of K cells has K - 1 free probabilities, and cannot tell more parameters."""
    if not extras or data.covariates is not None or data.is_exact.any():
        return []
    cells = 1
    for lower, upper, cuts in zip(data.lower.T, data.upper.T, data.cuts):
        cells *= 1 + (cuts or int(np.isfinite(np.union1d(lower, upper)).sum()))
        if cells > count:
            return []
    return [
        f"The thresholds make only {cells} cells, too few to determine {count} parameters. "
        f"Hold {' or '.join(extras)} with fixed=, or fit a simpler family."
    ]


def collinear_covariates(data: Boxes, held: Held) -> tuple[np.ndarray, list[str]]:
    """The covariates that the intercept and the earlier ones explain."""
    assert data.covariates is not None
    count = data.covariates.shape[1]
    free = ~held["coef"].all(1)
    design = data.covariates * free
    rounding = 1e-13 * np.linalg.norm(design, axis=0)
    if not held["loc"].all() or data.is_ordinal.any():
        design = design - design.mean(0)
    residuals = np.asarray(np.linalg.qr(design, mode="r"))
    tolerance = 1e-7 * np.linalg.norm(residuals, axis=0) + rounding
    aliased = np.zeros(count, bool)
    for k in np.flatnonzero(free):
        size = np.linalg.norm(residuals[:, k])
        aliased[k] = size <= tolerance[k]
        if not aliased[k]:
            direction = residuals[:, k] / size
            residuals = residuals - np.outer(direction, direction @ residuals)
    note = (
        f"The covariates are collinear: the intercept and earlier covariates explain "
        f"{list_columns(data.covariate_names, np.flatnonzero(aliased))}, whose coefficients are "
        "held at 0."
    )
    return aliased, [note] if aliased.any() else []
