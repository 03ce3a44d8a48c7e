"""What `factorize` returns."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Float, Int

from qmix.estimation.outcome import Outcome
from qmix.estimation.tables import Grid, Report
from qmix.models.robust.laws import ExponentialPower, NoiseMixture

_OUTLYING = 5
"""A component this many times wider than the bulk of the noise holds outliers."""


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Factorization(Outcome):
    """matrix = left @ right.T + noise.

    Attributes:
        left, right: Each has orthogonal columns, the largest first, and both have equal norms.
        noise: The components that were kept, from the narrowest to the widest.
        deviations: Each residual's root mean square, given the factors' uncertainty. NaN in gaps.
        penalty: The one that was given or chosen. `trace` is the climb at this penalty.
        bic_by_penalty: The modified BIC of each that was tried. Larger is better.
        component_trace: How many components were left at each point of `trace`.
    """

    kind: ClassVar[str] = "factorization"

    left: Float[np.ndarray, "rows rank"]
    right: Float[np.ndarray, "columns rank"]
    noise: NoiseMixture
    deviations: Float[np.ndarray, "rows columns"]
    penalty: float
    bic_by_penalty: dict[float, float]
    component_trace: Int[np.ndarray, " steps"]

    @property
    def rank(self) -> int:
        return self.left.shape[1]

    @property
    def low_rank(self) -> Float[np.ndarray, "rows columns"]:
        """The fitted matrix, with the gaps filled."""
        return self.left @ self.right.T

    @property
    def singular_values(self) -> Float[np.ndarray, " rank"]:
        return (self.left**2).sum(0)

    @property
    def _count(self) -> int:
        return int(np.isfinite(self.deviations).sum())

    @property
    def log_likelihood(self) -> float:
        """The objective without the penalty on components. It includes the factors' prior."""
        return self.bic_by_penalty[self.penalty] + len(self.noise.weights) * math.log(self._count)

    @property
    def responsibilities(self) -> Float[np.ndarray, "rows columns components"]:
        """The probability that each component gave each entry. NaN in gaps."""
        return self.noise.responsibilities(self.deviations)

    @property
    def _is_outlying(self) -> np.ndarray:
        widths = self.noise.components.std
        return widths > _OUTLYING * widths[np.searchsorted(self.noise.weights.cumsum(), 0.5)]

    @property
    def outliers(self) -> Float[np.ndarray, "rows columns"]:
        """The probability that an entry is an outlier. NaN in gaps.

        It sums the responsibilities of the components over five times as wide, in standard
        deviation, as those that hold the narrower half of the noise.
        """
        return self.responsibilities @ self._is_outlying

    def report(self) -> Report:
        laws, (rows, columns) = self.noise.components, self.deviations.shape
        lines = [
            *self.status_lines(),
            f"Rank {self.rank} factorization of {rows:,} by {columns:,}, "
            f"{self._count:,} entries observed",
            f"log-likelihood {self.log_likelihood:.2f}, penalty {self.penalty:.3g}, "
            f"{self.steps} steps",
            "singular values " + " ".join(f"{value:.4g}" for value in self.singular_values),
        ]
        numbers = np.column_stack([self.noise.weights, laws.p, laws.sigma, laws.std])
        table = [
            [f"{k}{' (outliers)' * bool(is_outlying)}", *(f"{value:.4g}" for value in values)]
            for k, (is_outlying, values) in enumerate(zip(self._is_outlying, numbers))
        ]
        grid = Grid(["noise component", "weight", "p", "sigma", "std"], table)
        return ["\n".join(lines), grid, *(self.notes if self.converged else [])]

    def to_record(self) -> dict[str, Any]:
        laws = self.noise.components
        return vars(self) | {
            "noise": {"weights": self.noise.weights, "p": laws.p, "sigma": laws.sigma},
            "bic_by_penalty": list(self.bic_by_penalty.items()),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any], family: Any, **shared: Any) -> Self:
        noise = record["noise"]
        return cls(
            noise=NoiseMixture(
                np.array(noise["weights"]), ExponentialPower(noise["p"], noise["sigma"])
            ),
            penalty=record["penalty"],
            bic_by_penalty=dict(record["bic_by_penalty"]),
            component_trace=np.array(record["component_trace"]),
            **{name: np.array(record[name], float) for name in ("left", "right", "deviations")},
            **shared,
        )
