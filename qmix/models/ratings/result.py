"""The result of `complete`."""

import dataclasses
import numbers
from collections.abc import Hashable
from typing import Any, ClassVar, Self, final

import numpy as np
from jaxtyping import Float

from qmix.estimation.outcome import Outcome
from qmix.estimation.tables import Grid, Report
from qmix.families.base import AbstractFamily
from qmix.families.names import name_of
from qmix.families.parameters import values_of
from qmix.models.ratings import records
from qmix.models.ratings.data import Codes, check_ratings
from qmix.models.ratings.ids import Ids, as_list
from qmix.models.ratings.model import Model


def _find(ids: Ids, values: Any, name: str) -> Codes:
    """A lone id is one that is not a sequence, or a tuple that is a known id."""
    if getattr(values, "ndim", None) == 0:
        values = values.item()
    is_lone = isinstance(values, str | bytes | frozenset) or not hasattr(values, "__iter__")
    if isinstance(values, tuple):
        is_lone = ids.find([values])[0] < len(ids)
    return ids.find([values]).reshape(()) if is_lone else ids.find(as_list(values, name))


@final
@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Completion(Outcome):
    """A low-rank model of ratings.

    Methods that take `users` and `items` work on them in pairs; either may be a single id. An id
    that was not in the data is treated as a typical user or item with few ratings.
    """

    kind: ClassVar[str] = "completion"

    fitted: Model

    @property
    def levels(self) -> np.ndarray:
        """The ratings that can be given, in order: the columns of `predict_proba`."""
        levels = self.fitted.levels
        is_plain = all(isinstance(level, numbers.Real) for level in levels)
        return np.array(levels) if is_plain else np.fromiter(levels, object)

    @property
    def users(self) -> list:
        return list(self.fitted.users.labels)

    @property
    def items(self) -> list:
        return list(self.fitted.items.labels)

    @property
    def rank(self) -> int:
        return self.fitted.user_table.shape[1] - 1

    @property
    def noise(self) -> AbstractFamily:
        return self.fitted.noise

    @property
    def thresholds(self) -> Float[np.ndarray, " cuts"]:
        """Those of the average user."""
        scale = self.fitted.scale
        return scale._replace(stretch=scale.stretch.mean(0)[None]).edges()[0, 1:-1]

    @property
    def user_factors(self) -> Float[np.ndarray, "users rank"]:
        return self.fitted.user_table[:-1, :-1, -1].astype(float)

    @property
    def item_factors(self) -> Float[np.ndarray, "items rank"]:
        return self.fitted.item_table[:-1, :-1, -1].astype(float)

    def _pairs(self, users: Any, items: Any) -> tuple[Codes, Codes, tuple[int, ...]]:
        user = _find(self.fitted.users, users, "users")
        item = _find(self.fitted.items, items, "items")
        if user.ndim and item.ndim and len(user) != len(item):
            raise ValueError(f"There are {len(user)} users for {len(item)} items.")
        user, item = np.broadcast_arrays(user, item)
        return user.ravel(), item.ravel(), user.shape

    def predict(self, users: Any, items: Any) -> Float[np.ndarray, " pairs"]:
        """The expected rating. Levels that are words count from 0."""
        user, item, shape = self._pairs(users, items)
        return self.fitted.expected(user, item).reshape(shape)[()]

    def predict_proba(self, users: Any, items: Any) -> Float[np.ndarray, "pairs levels"]:
        """The probability of each of `levels`."""
        user, item, shape = self._pairs(users, items)
        return self.fitted.probabilities(user, item).reshape(*shape, len(self.fitted.levels))

    def latent(self, users: Any, items: Any) -> Float[np.ndarray, " pairs"]:
        """The mean of m, to which the noise is added."""
        user, item, shape = self._pairs(users, items)
        return self.fitted.latent(user, item)[0].astype(float).reshape(shape)[()]

    def recommend(self, user: Hashable, k: int = 10) -> list:
        """The k items with the highest expected rating that the user has not rated, best first."""
        if not isinstance(k, numbers.Integral) or k < 0:
            raise ValueError(f"k must be a whole number that is not negative, not {k!r}.")
        fitted = self.fitted
        row = fitted.users.find([user])[0]
        rated = fitted.rated[fitted.starts[row] : fitted.starts[row + 1]]
        item = np.setdiff1d(np.arange(len(fitted.items)), rated)
        expected = fitted.expected(np.full_like(item, row), item)
        return [fitted.items.labels[j] for j in item[np.argsort(-expected, kind="stable")[:k]]]

    def fold_in(self, user: Hashable, items: Any, ratings: Any) -> Self:
        """A copy that knows this user by these ratings alone. Nothing else is refitted."""
        items = as_list(items, "items")
        data = check_ratings([user] * len(items), items, ratings, self.fitted.allowed, "error")
        item = self.fitted.items.find(data.items.labels)[data.item]
        if not (item < len(self.fitted.items)).any():
            raise ValueError(f"None of these items is known, such as {items[0]!r}.")
        fitted = self.fitted.with_user(user, item, data.level, data.levels)
        return dataclasses.replace(self, fitted=fitted)

    def strengths(self) -> Float[np.ndarray, " rank"]:
        """The root mean square that each orthogonal factor adds to m, in units of the noise."""
        left, right = (
            np.asarray(np.linalg.qr(factors / len(factors) ** 0.5, "r"))
            for factors in (self.user_factors, self.item_factors)
        )
        return np.linalg.svd(left @ right.T, compute_uv=False) / self.fitted.law.deviation

    def report(self) -> Report:
        fitted, count = self.fitted, len(self.fitted.rated)
        objective = "leave-one-out" if fitted.ridge is None else "penalised"
        lines = [
            *self.status_lines(),
            f"rank {self.rank} completion with {name_of(type(self.noise))} noise: "
            f"{self.status} after {self.steps} sweeps",
            f"{count:,} ratings of {len(fitted.items):,} items by {len(fitted.users):,} users, "
            f"in {len(fitted.levels):,} levels",
            f"{objective} log-likelihood {self.trace[-1]:.2f}",
        ]
        rows = [[name, f"{value.item():.4g}"] for name, value in values_of(self.noise).items()]
        if fitted.scale.points is None:
            pairs = zip(fitted.levels, fitted.levels[1:], self.thresholds)
            rows += [[f"threshold {low} | {high}", f"{cut:.4g}"] for low, high, cut in pairs]
        strengths = " ".join(f"{value:.2f}" for value in self.strengths())
        closing = [f"strength of each factor: {strengths}", *(self.notes if self.converged else ())]
        return ["\n".join(lines), Grid(["parameter", "estimate"], rows), "\n".join(closing)]

    def to_record(self) -> dict[str, Any]:
        return records.to_record(self.fitted)

    @classmethod
    def from_record(cls, record: dict[str, Any], family: Any, **shared: Any) -> Self:
        return cls(fitted=records.from_record(record, family), **shared)
