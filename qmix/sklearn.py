"""scikit-learn estimators: a covariance estimator and an imputer."""

from typing import Any, Self, final

import numpy as np

from qmix.data.boxes import Boxes
from qmix.data.ordinal import encode_levels
from qmix.data.quantizer import Quantizer
from qmix.estimation.fit import fit
from qmix.families.names import family_named

try:
    from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("qmix.sklearn needs scikit-learn: pip install scikit-learn") from error


class _AbstractEstimator(BaseEstimator):
    """X holds exact values unless an option says otherwise, and NaN where one is missing.

    Args:
        family: A family's class, or its name.
        thresholds: X holds the codes of a quantizer with these thresholds.
        rounded: X holds values rounded to this step.
        limits: Detection limits, one a column (NaN for none). A value at or below its limit is
            only known to be below it.
        ordinal: True if every column is ordinal, or the indices of those that are. A level that
            training never saw counts as the nearest one that it did.
        fixed, accuracy: As for `qmix.fit`.
        random_state: An integer that shifts the integration points.

    Attributes:
        result_: The `qmix.Fit`.
    """

    def __init__(
        self,
        family: Any = "gaussian",
        *,
        thresholds: Any = None,
        rounded: Any = None,
        limits: Any = None,
        ordinal: Any = False,
        fixed: dict[str, Any] | None = None,
        accuracy: float = 0.1,
        random_state: int | None = None,
    ):
        self.family = family
        self.thresholds = thresholds
        self.rounded = rounded
        self.limits = limits
        self.ordinal = ordinal
        self.fixed = fixed
        self.accuracy = accuracy
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _boxes(self, X: Any, weights: Any = None, *, training: bool = False) -> Boxes:
        if not training:
            check_is_fitted(self)
        x: Any = validate_data(self, X, reset=training, dtype=float, ensure_all_finite="allow-nan")
        dim = x.shape[1]
        ordinal = np.arange(dim) if self.ordinal is True else np.asarray(self.ordinal or (), int)
        known = x.copy()
        known[:, ordinal] = np.nan
        if self.thresholds is not None and self.rounded is not None:
            raise ValueError("Give thresholds or rounded, not both.")
        if self.thresholds is not None:
            cells = Quantizer(self.thresholds).boxes(known)
        else:
            cells = (
                Boxes.exact(known) if self.rounded is None else Boxes.rounded(known, self.rounded)
            )
        limits = np.asarray(np.nan if self.limits is None else self.limits, float)
        lower = np.where(known <= limits, -np.inf, cells.lower)
        upper = np.where(known <= limits, limits, cells.upper)
        levels: list[tuple | None] = [None] * dim
        for j in ordinal:
            levels[j] = (
                encode_levels(x[:, j], None, f"column {j}")[1]
                if training
                else self.result_.levels[j]
            )
            labels = np.array(levels[j], float)
            nearest = np.searchsorted((labels[1:] + labels[:-1]) / 2, x[:, j])
            lower[:, j] = np.where(np.isnan(x[:, j]), np.nan, nearest)
            upper[:, j] = lower[:, j] + 1
        names = getattr(self, "feature_names_in_", None)
        return Boxes(lower, upper, weights, names=names).replace(levels=tuple(levels))

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        family = family_named(self.family) if isinstance(self.family, str) else self.family
        data = self._boxes(X, sample_weight, training=True)
        self.result_ = fit(
            family, data, fixed=self.fixed, accuracy=self.accuracy, key=self.random_state
        )
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log-likelihood."""
        data = self._boxes(X)
        return self.result_.log_mass(data)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood of the rows."""
        return float(np.average(self.score_samples(X), weights=sample_weight))


@final
class QuantizedCovariance(_AbstractEstimator):
    """The mean and covariance behind quantized, censored, ordinal or missing values."""

    @property
    def location_(self) -> np.ndarray:
        return self.result_.model.mean

    @property
    def covariance_(self) -> np.ndarray:
        return self.result_.model.covariance

    @property
    def precision_(self) -> np.ndarray:
        return np.linalg.inv(self.covariance_)


@final
class QuantizedImputer(OneToOneFeatureMixin, TransformerMixin, _AbstractEstimator):
    """Replaces each entry by its conditional mean, and a missing ordinal one by its mean level."""

    def transform(self, X: Any) -> np.ndarray:
        data = self._boxes(X)
        filled = self.result_.impute(data).mean
        columns = [j for j, labels in enumerate(data.levels) if labels]
        if columns:
            given = np.asarray(X, float)
            for j, shares in zip(columns, self.result_.level_probabilities(data).values()):
                filled[:, j] = np.where(np.isnan(given[:, j]), shares @ data.levels[j], given[:, j])
        return filled
