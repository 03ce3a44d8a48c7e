"""What `fit` returns."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from qmix import storage
from qmix.data.boxes import Boxes, as_complex, checked_data
from qmix.ecm.structure import AbstractStructure, structure_name, structure_named, to_hermitian
from qmix.estimation import predict, report
from qmix.estimation.information import Uncertainty, derived
from qmix.estimation.intervals import confidence_intervals
from qmix.estimation.outcome import Criteria, Outcome
from qmix.estimation.setup import as_float64
from qmix.estimation.tables import Report
from qmix.families.names import family_from_record, family_record
from qmix.families.parameters import Parameters, Values, values_of
from qmix.families.shape import shapes_of
from qmix.integrate.rows import as_key
from qmix.integrate.standard import split_thresholds

_PLAIN_FIELDS = (
    "log_likelihood",
    "log_likelihood_error",
    "integration_error",
    "rows",
    "parameter_count",
)


class ComplexViews:
    """The law of real and imaginary parts, as that of the complex columns."""

    model: Any
    is_complex: bool

    def _require_complex(self) -> None:
        if not self.is_complex:
            raise AttributeError("This fit is to real data. See .model.loc and .model.scatter.")

    @property
    def complex_loc(self) -> np.ndarray:
        """For complex data, the location of the complex columns."""
        self._require_complex()
        return as_complex(*np.split(self.model.loc, 2, -1))

    @property
    def hermitian_scatter(self) -> np.ndarray:
        """For complex data, the scatter of the complex columns: E[x x^H] for a centred Gaussian."""
        self._require_complex()
        return to_hermitian(self.model.scatter)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Fit(Criteria, ComplexViews, Outcome):
    """A maximum likelihood fit. Its arrays are NumPy float64.

    Attributes:
        model: The fitted family.
        thresholds: An array for each column, empty unless the column is ordinal.
        coef: Shape (covariates, dim).
        log_likelihood: Summed over rows.
        log_likelihood_error: Its integration error, bias and noise together.
        integration_error: The root mean square distance to the exact maximum, in standard errors.
        rows: The total weight of the rows that hold an observation.
        parameter_count: How many parameters were estimated.
        names, covariate_names, levels, is_complex: As in the data.
        structure, fixed: The structure that was asked for, and a mask of each held parameter.
        loadings: For a `Factor` structure, shape (dim, factors), along their principal axes.
    """

    kind: ClassVar[str] = "fit"

    model: Any
    thresholds: list[np.ndarray]
    coef: Float[np.ndarray, "covariates dim"]
    log_likelihood: float
    log_likelihood_error: float
    integration_error: float
    rows: float
    parameter_count: int
    names: tuple[str, ...] | None
    covariate_names: tuple[str, ...] | None
    levels: tuple[tuple | None, ...]
    uncertainty: Uncertainty | Callable[[], Uncertainty] | None = None
    is_quick: bool = True
    is_complex: bool = False
    structure: AbstractStructure | None = None
    fixed: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    loadings: np.ndarray | None = None

    @property
    def parameters(self) -> Parameters:
        """The model with its coefficients and thresholds, for the pure layer."""
        return Parameters(self.model, self.coef, self.thresholds)

    def _values(self) -> Values:
        loadings = {} if self.loadings is None else {"loadings": self.loadings}
        return values_of(self.parameters) | derived(self.model, self.is_complex) | loadings

    def _by_name(self, values: Values, trailing: tuple[int, ...] = ()) -> SimpleNamespace:
        cuts = [len(column) for column in self.thresholds]
        absent = {"coef": np.zeros(self.coef.shape + trailing)}
        thresholds = split_thresholds(values.get("thresholds"), cuts)
        return SimpleNamespace(**absent | values | {"thresholds": thresholds})

    @property
    def estimates(self) -> SimpleNamespace:
        """Every estimate, under the same names as `stderr`."""
        return self._by_name(self._values())

    @property
    def has_stderr(self) -> bool:
        return self.uncertainty is not None

    @property
    def has_quick_stderr(self) -> bool:
        return isinstance(self.uncertainty, Uncertainty) or (self.has_stderr and self.is_quick)

    def _measured(self) -> Uncertainty:
        if callable(self.uncertainty):
            self.uncertainty = self.uncertainty()  # which also lets go of the data
        if self.uncertainty is not None:
            return self.uncertainty
        if not self.is_quick:
            raise ValueError(
                "This fit was saved without its standard errors. Read .stderr before .save."
            )
        unknown = {name: np.full(np.shape(value), np.nan) for name, value in self._values().items()}
        return Uncertainty(unknown, unknown, [], None)

    @property
    def stderr(self) -> SimpleNamespace:
        """Standard errors from the observed information, computed on first use.

        They go by the model's field names, and `correlation`, `thresholds` and `coef`. A held
        parameter has 0, and one on a boundary or not identified has NaN.
        """
        return self._by_name(self._measured().stderr)

    @property
    def sandwich_stderr(self) -> SimpleNamespace:
        """Standard errors that hold even if the family is wrong (Huber and White)."""
        return self._by_name(self._measured().sandwich)

    @property
    def parameter_names(self) -> list[str]:
        """The estimated parameters, in the order of `parameter_covariance`."""
        return self._measured().names

    @property
    def parameter_covariance(self) -> Float[np.ndarray, "parameters parameters"]:
        """The covariance of the estimates, from the observed information."""
        covariance = self._measured().covariance
        if covariance is None:
            raise ValueError(
                "The covariance is kept only for fits of up to 2,000 parameters that were climbed."
            )
        return covariance

    def confidence_intervals(
        self, level: float = 0.95, *, sandwich: bool = False
    ) -> SimpleNamespace:
        """Limits along a last axis of length 2, within each parameter's range."""
        errors = self._measured().sandwich if sandwich else self._measured().stderr
        limits = confidence_intervals(self._values(), errors, shapes_of(self.model), level)
        return self._by_name(limits, (2,))

    @contextlib.contextmanager
    def applied_to(self, data: Boxes, covariates: Any) -> Iterator[Boxes]:
        """The data matched to the fit's columns and levels, with float64 on."""
        data = as_float64(checked_data(data, covariates))
        with jax.enable_x64(True):
            yield predict.conform(data, self.names, self.covariate_names, self.levels)

    def log_mass(self, data: Boxes, *, covariates: Any = None) -> Float[np.ndarray, " rows"]:
        """Each row's log-likelihood under the fit, unweighted."""
        with self.applied_to(data, covariates) as rows:
            return predict.log_masses(
                self.parameters, rows, as_key(0), predict.default_points(rows)
            )

    def score(self, data: Boxes, *, covariates: Any = None) -> float:
        """The log-likelihood of other data: the weighted sum of `log_mass`."""
        return float(self.log_mass(data, covariates=covariates) @ np.asarray(data.weights))

    def impute(self, data: Boxes, *, covariates: Any = None) -> predict.Imputation:
        """The mean and standard deviation of every entry's latent value, given its row."""
        with self.applied_to(data, covariates) as rows:
            return predict.impute(
                self.parameters, rows, as_key(0), predict.default_points(rows) // 4
            )

    def level_probabilities(
        self, data: Boxes, *, covariates: Any = None
    ) -> dict[str | int, np.ndarray]:
        """For each ordinal column, by name or index, shape (rows, levels). A seen level has 1."""
        with self.applied_to(data, covariates) as rows:
            points = predict.default_points(rows) // 4
            return predict.level_probabilities(self.parameters, rows, as_key(0), points)

    def draw(
        self, data: Boxes, key: PRNGKeyArray | int, n: int = 1, *, covariates: Any = None
    ) -> Float[np.ndarray, "n rows dim"]:
        """n independent sets of latent values inside the boxes, at the fitted parameters."""
        if n < 1:
            raise ValueError(f"n must be at least 1, not {n}.")
        with self.applied_to(data, covariates) as rows:
            return predict.draw(self.parameters, rows, as_key(key), n)

    def to_dict(self) -> dict[str, Any]:
        """The attributes under their own names, ready for JSON. NaN is None."""
        moments = {n: getattr(self.model, n) for n in ("mean", "covariance", "correlation")}
        others = (
            "status",
            "notes",
            "steps",
            "converged",
            "aic",
            "bic",
            "names",
            "covariate_names",
            "levels",
            "thresholds",
            "coef",
            "trace",
        )
        return storage.plain(
            {"model": family_record(self.model) | moments}
            | {name: getattr(self, name) for name in (*_PLAIN_FIELDS, *others)}
            | {"is_complex": self.is_complex, "structure": structure_name(self.structure)}
            | {"loadings": _parts(self.loadings)}
            | {"stderr": vars(self.stderr) if self.has_quick_stderr else None}
        )

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles hold the standard errors, as saved files do, and never the data."""
        return vars(self) | {"uncertainty": self._measured() if self.has_quick_stderr else None}

    def report(self) -> Report:
        return report.fit_report(self)

    def to_record(self) -> dict[str, Any]:
        """With the standard errors, if they are known or quick to compute."""
        uncertainty = vars(self._measured()) if self.has_quick_stderr else None
        held = {name: mask for name, mask in self.fixed.items() if mask.any()}
        return self.to_dict() | {
            "uncertainty": uncertainty,
            "is_quick": self.is_quick,
            "fixed": held,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any], family: Any, **shared: Any) -> Self:
        model = family_from_record(record["model"], family)
        uncertainty = None
        if saved := record["uncertainty"]:
            stderr, sandwich = (
                {k: _floats(v) for k, v in saved[kind].items()} for kind in ("stderr", "sandwich")
            )
            covariance = None if saved["covariance"] is None else _floats(saved["covariance"])
            uncertainty = Uncertainty(stderr, sandwich, saved["names"], covariance)
        return cls(
            model=model,
            thresholds=[_floats(column) for column in record["thresholds"]],
            coef=_floats(record["coef"]).reshape(-1, model.dim),
            names=record["names"] and tuple(record["names"]),
            covariate_names=record["covariate_names"] and tuple(record["covariate_names"]),
            levels=tuple(None if labels is None else tuple(labels) for labels in record["levels"]),
            uncertainty=uncertainty,
            is_quick=record["is_quick"],
            is_complex=record.get("is_complex", False),
            structure=structure_named(record.get("structure")),
            fixed={name: np.array(mask, bool) for name, mask in record.get("fixed", {}).items()},
            loadings=_whole(record.get("loadings")),
            **{name: record[name] for name in _PLAIN_FIELDS},
            **shared,
        )


def _parts(matrix: Any) -> Any:
    """JSON has no complex numbers."""
    return {"real": np.real(matrix), "imag": np.imag(matrix)} if np.iscomplexobj(matrix) else matrix


def _whole(saved: Any) -> np.ndarray | None:
    if isinstance(saved, dict):
        return as_complex(_floats(saved["real"]), _floats(saved["imag"]))
    return saved and _floats(saved)


def _floats(values: Any) -> np.ndarray:
    return np.array(values, float)  # None becomes NaN
