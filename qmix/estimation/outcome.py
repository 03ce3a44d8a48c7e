"""What every result shares: a status, notes and a trace, a printed table, and a saved form."""

import abc
import dataclasses
import warnings
from typing import Any, ClassVar, Literal, Self

import numpy as np

from qmix import storage
from qmix.estimation.tables import Printable

Status = Literal["converged", "boundary", "not_identified", "max_steps"]


class FitWarning(UserWarning):
    """A fit's status is not "converged"."""


class Criteria:
    """AIC and BIC, for a result that has a `log_likelihood`, a `parameter_count` and `rows`."""

    @property
    def aic(self: Any) -> Any:
        return 2 * self.parameter_count - 2 * self.log_likelihood

    @property
    def bic(self: Any) -> Any:
        return self.parameter_count * np.log(np.maximum(self.rows, 1)) - 2 * self.log_likelihood


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Outcome(Printable):
    """The result of an estimator.

    Attributes:
        status: "converged", "boundary", "not_identified" or "max_steps".
        notes: Plain sentences. Unless it converged, the first says why.
        steps: Passes over the data.
        trace: The objective after each accepted step.
    """

    kind: ClassVar[str]
    """Names the class in saved files."""

    status: Status
    notes: list[str]
    steps: int
    trace: np.ndarray

    @abc.abstractmethod
    def to_record(self) -> dict[str, Any]:
        """What to save besides the attributes above."""

    @classmethod
    @abc.abstractmethod
    def from_record(cls, record: dict[str, Any], family: Any, **shared: Any) -> Self:
        """The inverse of `to_record`. `family` is the user's class, if they passed one."""

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    def status_lines(self) -> list[str]:
        """What leads the printed table."""
        return [] if self.converged else [f"Status: {self.status}", *self.notes, ""]

    def warned(self) -> Self:
        """Warns the caller of a public function, unless this converged."""
        if not self.converged:
            warnings.warn(f"The fit's status is {self.status}. {self.notes[0]}", FitWarning, 3)
        return self

    def save(self, path: storage.FilePath) -> None:
        """Writes versioned JSON, whole or not at all, for `qmix.load`."""
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(Outcome)}
        storage.save(path, self.kind, shared | self.to_record())
