"""Choosing among families."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from qmix.data.boxes import Boxes
from qmix.ecm.structure import AbstractStructure
from qmix.estimation.fit import estimate
from qmix.estimation.result import Fit
from qmix.estimation.tables import Grid, Printable, Report
from qmix.families.base import AbstractFamily, field_names
from qmix.families.names import FAMILIES, family_named, name_of
from qmix.families.parameters import check_known

_CLEAR = 4
"""A gap decides a ranking when it is this many integration errors wide."""
_LEAST_ERROR = 0.03
_COLUMNS = ("parameter_count", "log_likelihood", "log_likelihood_error", "aic", "bic", "status")


def _gap(a: Fit, b: Fit) -> float:
    """The smaller of the gaps in AIC and BIC, in units of log-likelihood."""
    return min(abs(a.aic - b.aic), abs(a.bic - b.bic)) / 2


@dataclasses.dataclass(repr=False)
class Comparison(Printable, Mapping[str, Fit]):
    """The fits by family name, lowest BIC first."""

    fits: dict[str, Fit]

    def __getitem__(self, name: str) -> Fit:
        return self.fits[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.fits)

    def __len__(self) -> int:
        return len(self.fits)

    @property
    def best(self) -> Fit:
        return next(iter(self.fits.values()))

    @property
    def table(self) -> list[dict[str, Any]]:
        """One record a family, as `pandas.DataFrame` takes them."""
        return [
            {"family": name} | {column: getattr(fit, column) for column in _COLUMNS}
            for name, fit in self.items()
        ]

    @property
    def notes(self) -> list[str]:
        notes = [f"{name}: {fit.notes[0]}" for name, fit in self.items() if not fit.converged]
        for (first, a), (second, b) in itertools.combinations(self.items(), 2):
            if _gap(a, b) < 2 * (a.log_likelihood_error + b.log_likelihood_error):
                notes.append(f"{first} and {second} tie on AIC or BIC, within integration error.")
        return notes

    def report(self) -> Report:
        rows = [
            [name, str(count), f"{value:.2f}", f"{error:.2g}", f"{aic:.2f}", f"{bic:.2f}", status]
            for name, count, value, error, aic, bic, status in map(dict.values, self.table)
        ]
        headers = ["family", "parameters", "log-likelihood", "error", "AIC", "BIC", "status"]
        return [Grid(headers, rows), *(["\n".join(self.notes)] if self.notes else [])]


def compare(
    data: Boxes,
    families: Iterable[type[AbstractFamily] | str] = tuple(FAMILIES),
    *,
    fixed: Mapping[str, Any] | None = None,
    covariates: Any = None,
    structure: AbstractStructure | None = None,
    accuracy: float = 0.1,
    key: PRNGKeyArray | int | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Fits several families, and ranks them by BIC.

    Where two are close in AIC or BIC, their log-likelihoods are integrated again with more points.

    Args:
        data, covariates, structure, accuracy, key, progress: As for `fit`.
        families: Classes, or names such as "t". By default all six.
        fixed: Held in each family that has the parameter.
    """
    listed = [families] if isinstance(families, str | type) else families
    classes = [family_named(family) if isinstance(family, str) else family for family in listed]
    if not classes or not all(isinstance(family, type) for family in classes):
        raise ValueError("families must list classes such as qmix.StudentT, or names such as 't'.")
    known = {family: [*field_names(family), "coef", "thresholds"] for family in classes}
    check_known(fixed or (), dict.fromkeys(itertools.chain(*known.values())))

    def run(family: type[AbstractFamily], start: Any, **options: Any) -> Fit:
        held = {name: value for name, value in (fixed or {}).items() if name in known[family]}
        options |= {
            "covariates": covariates,
            "structure": structure,
            "accuracy": accuracy,
            "key": key,
            "progress": progress,
        }
        return estimate(start, data, fixed=held, **options)

    fits = {family: run(family, family) for family in known}
    for _ in range(2):
        for family, fit in fits.items():
            gap = min(
                (_gap(fit, other) for other in fits.values() if other is not fit), default=1e300
            )
            goal = max(gap / _CLEAR, _LEAST_ERROR)
            if fit.log_likelihood_error > goal:
                fits[family] = run(family, fit.parameters, likelihood_accuracy=0.8 * goal)
    ranked = sorted(fits.items(), key=lambda item: item[1].bic)
    return Comparison({name_of(family): fit for family, fit in ranked})
