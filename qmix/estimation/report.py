"""The table that a fit prints."""

import itertools
import math
from typing import TYPE_CHECKING, Any

from qmix.ecm.structure import structure_name
from qmix.estimation.tables import Grid, Report
from qmix.families.names import name_of
from qmix.families.shape import shapes_of

if TYPE_CHECKING:
    from qmix.estimation.result import Fit

_MOST_IN_PAIRS = 8
_MOST_IN_MATRIX = 30


def _estimate_and_error(value: float, error: float | None) -> list[str]:
    """The estimate down to the third digit of its standard error."""
    if error is None:
        return [f"{value:.8g}"]
    if not error > 0:
        return [f"{value:.8g}", "held" if error == 0 else "n/a"]
    digits = 3 + math.floor(math.log10(max(abs(value), 1e-300))) - math.floor(math.log10(error))
    return [f"{value:#.{min(max(digits, 3), 15)}g}".rstrip("."), f"{error:#.3g}".rstrip(".")]


def _heading(fit: "Fit") -> str:
    lines = fit.status_lines()
    dim = fit.model.dim
    rows = f"{fit.rows:,.0f}" if fit.rows.is_integer() else f"{fit.rows:g}"
    traits = ["circular"] * fit.is_complex + [structure_name(fit.structure)] * bool(fit.structure)
    title = " ".join([*map(str, traits), name_of(type(fit.model))])
    lines += [
        f"{title} fit to {rows} rows and {dim} column{'s' * (dim > 1)}: "
        f"{fit.status} after {fit.steps} pass{'es' * (fit.steps != 1)}",
        f"log-likelihood {fit.log_likelihood:.2f}   AIC {fit.aic:.2f}   BIC {fit.bic:.2f}",
    ]
    if fit.log_likelihood_error:
        lines.append(
            f"integration error: {fit.log_likelihood_error:.2g} in the log-likelihood, "
            f"{fit.integration_error:.2g} standard errors in the estimates"
        )
    return "\n".join(lines)


def fit_report(fit: "Fit") -> Report:
    model, dim = fit.model, fit.model.dim
    names = fit.names or [str(j) for j in range(dim)]
    errors = fit.stderr if fit.has_quick_stderr else None
    estimates = fit.estimates
    ordinal = [labels is not None for labels in fit.levels]

    def cells(name: str, *index: int) -> list[str]:
        def pick(values: Any) -> float:
            value = getattr(values, name)
            return float(value[index[0]][index[1]] if name == "thresholds" else value[index])

        return _estimate_and_error(pick(estimates), errors and pick(errors))

    rows = [[name, *cells(name)] for name in shapes_of(model)]
    for name in ("loc", "scatter", "skew"):
        for j in range(dim if hasattr(model, name) else 0):
            index = (j, j) if name == "scatter" else (j,)
            is_convention = ordinal[j] and name != "skew" and getattr(model, name)[index] in (0, 1)
            if not is_convention:
                rows.append([f"{name}[{names[j]}]", *cells(name, *index)])
    for j, column in enumerate(names):
        for k, covariate in enumerate(fit.covariate_names or range(len(fit.coef))):
            rows.append([f"coef[{covariate}, {column}]", *cells("coef", k, j)])
    for j, labels in enumerate(fit.levels):
        for k, (low, high) in enumerate(zip(labels or (), (labels or ())[1:])):
            rows.append([f"threshold[{names[j]}: {low} | {high}]", *cells("thresholds", j, k)])
    if fit.loadings is not None and not fit.is_complex:
        for k, j in itertools.product(range(fit.loadings.shape[1]), range(dim)):
            rows.append([f"loading[{names[j]}, {k}]", *cells("loadings", j, k)])
    error_header = ["std. error"] if errors else []
    report: Report = [_heading(fit)]
    if rows:
        report.append(Grid(["parameter", "estimate", *error_header], rows))

    if 1 < dim <= _MOST_IN_PAIRS:
        shown = (
            ["correlation"]
            if all(ordinal) and not hasattr(model, "skew")
            else ["scatter", "correlation"]
        )
        pairs = [
            [f"{names[i]}, {names[j]}", *(cell for name in shown for cell in cells(name, i, j))]
            for i, j in itertools.combinations(range(dim), 2)
        ]
        report.append(Grid(["pair", *(h for name in shown for h in (name, *error_header))], pairs))
    elif 1 < dim <= _MOST_IN_MATRIX:
        lines = [
            [names[i], *(f"{r:.2f}" for r in estimates.correlation[i, :i])] for i in range(1, dim)
        ]
        report.append(Grid(["correlation", *names[:-1]], lines))

    remarks = list(fit.notes) if fit.converged else []
    if dim > _MOST_IN_PAIRS:
        remarks.append(
            "The scatter and correlation in full are in .model, their errors in .stderr."
        )
    if errors is None:
        remarks.append(
            "Standard errors take long here. Read .stderr, or pass --stderr, to compute them."
            if fit.has_stderr
            else "This fit has no standard errors."
        )
    return [*report, "\n".join(remarks)] if remarks else report
