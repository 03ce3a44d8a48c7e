"""A fitted model of ratings, by number rather than by id."""

import dataclasses
import functools
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from qmix.families.base import AbstractFamily
from qmix.models.ratings.blocks import CHUNK
from qmix.models.ratings.data import Codes, is_number
from qmix.models.ratings.ids import Ids
from qmix.models.ratings.law import Cells, Law, Values
from qmix.models.ratings.pattern import Pattern
from qmix.models.ratings.prior import Regression, Table
from qmix.models.ratings.propagate import Propagation, leave_out, surrogate
from qmix.models.ratings.scale import Scale
from qmix.models.ratings.start import level_values

_PAIRS = 256
_FOLDING_STEPS = 30


def _second_moment(row: Float[np.ndarray, "size size+1"]) -> Float[np.ndarray, "size size"]:
    """Of what multiplies the other side's row: the factors, and a 1 in place of the bias."""
    factors = row[:, -1].copy()
    factors[-1] = 1
    return np.outer(factors, factors) + np.pad(row[:-1, :-2], (0, 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Arrays by user or item have one more row, for strangers.

    Attributes:
        user_table, item_table: The posterior of the factors, and last of the bias.
        rated: The items that each user rated, user after user, from `starts`.
        pattern, user_prior, stretch_prior: What a new user is drawn from.
    """

    users: Ids
    items: Ids
    levels: list
    noise: AbstractFamily
    user_table: Table
    item_table: Table
    item_log_scale: Float[np.ndarray, " items"]
    scale: Scale
    rated: Codes
    starts: Int[np.ndarray, " users+1"]
    ridge: float | None
    pattern: Pattern | None
    user_prior: Regression
    stretch_prior: Regression | None

    @functools.cached_property
    def law(self) -> Law:
        return Law(self.noise)

    @functools.cached_property
    def edges(self) -> np.ndarray:
        return self.scale.edges()

    @property
    def allowed(self) -> list | None:
        """The ratings that new data may hold, or None for any number."""
        is_open = self.scale.points is not None and all(map(is_number, self.levels))
        return None if is_open else self.levels

    def _whole_row(self, user: int) -> tuple[Values, Values]:
        """`latent` for one user and every item, as products with no gathering."""
        own, others = self.user_table[user], self.item_table
        design = others[:, :, -1].copy()
        design[:, -1] = 1
        square = np.pad(_second_moment(own), ((0, 0), (0, 1))).ravel()
        variance = np.einsum("pi,pi->p", design @ own[:, :-1], design)
        variance += others.reshape(len(others), -1) @ square
        return design @ own[:, -1] + others[:, -1, -1], np.maximum(variance, 0)

    def latent(self, user: Codes, item: Codes) -> tuple[Values, Values]:
        """The mean and variance of m."""
        if len(user) > max(_PAIRS, len(self.items) // 4) and (user == user[0]).all():
            mean, variance = self._whole_row(user[0])
            return mean[item], variance[item]
        mean, variance = np.empty((2, len(user)), np.float32)
        for start in range(0, len(user), _PAIRS):
            part = slice(start, start + _PAIRS)
            a, b = self.user_table.take(user[part], 0), self.item_table.take(item[part], 0)
            u, v = a[:, :, -1].copy(), b[:, :, -1].copy()
            mean[part] = np.einsum("pi,pi->p", u[:, :-1], v[:, :-1]) + u[:, -1] + v[:, -1]
            u[:, -1] = v[:, -1] = 1
            spread = np.einsum("pi,pi->p", (a[:, :, :-1] @ v[:, :, None])[:, :, 0], v)
            spread += np.einsum("pi,pi->p", (b[:, :, :-1] @ u[:, :, None])[:, :, 0], u)
            a[:, -1] = a[:, :, -2:] = 0
            variance[part] = spread + np.vecdot(a.reshape(len(a), -1), b.reshape(len(b), -1))
        return mean, np.maximum(variance, 0)

    def _probabilities(self, user: Codes, item: Codes) -> Float[np.ndarray, "pairs levels"]:
        count = len(self.levels)
        edges = self.edges[user if len(self.edges) > 1 else 0 * user]
        each = (*self.latent(user, item), np.exp(self.item_log_scale[item]))
        cells = Cells(edges[:, :-1].ravel(), edges[:, 1:].ravel(), *np.repeat(each, count, 1))
        log_mass = self.law.score(cells).log_mass.reshape(-1, count).astype(float)
        mass = np.exp(log_mass - log_mass.max(1, keepdims=True))
        return mass / mass.sum(1, keepdims=True)

    def probabilities(self, user: Codes, item: Codes, *, as_mean: bool = False) -> np.ndarray:
        """Of each level, for each pair; or only their mean, which takes less memory."""
        values = level_values(self.levels)
        result = np.empty(len(user) if as_mean else (len(user), len(values)))
        step = max(1, 4 * CHUNK // len(values))
        for start in range(0, len(user), step):
            part = slice(start, start + step)
            shares = self._probabilities(user[part], item[part])
            result[part] = shares @ values if as_mean else shares
        return result

    def expected(self, user: Codes, item: Codes) -> Values:
        points = self.scale.points
        if points is None or len(points) <= 32:
            return self.probabilities(user, item, as_mean=True)
        mean, _, log_weight = (np.asarray(a, float) for a in self.law.noise)
        offset = self.law.deviation * np.exp(log_weight) @ mean * np.exp(self.item_log_scale[item])
        return np.clip(self.latent(user, item)[0] + offset + self.law.loc, points[0], points[-1])

    def _infer_user(self, item: Codes, level: Codes, levels: list) -> tuple[np.ndarray, np.ndarray]:
        """A new user's posterior and stretch, with the items as they are."""
        is_plain, nobody = self.ridge is not None, np.zeros_like(item)
        features = np.ones((1, 1))
        if self.pattern is not None:
            shape = (1, len(self.item_table))
            features = self.pattern.features(sparse.csr_array((nobody + 1, (nobody, item)), shape))
        others = self.item_table[item].astype(float)
        design, bias = others[:, :, -1].copy(), others[:, -1, -1]
        design[:, -1] = not is_plain
        scale = self.scale._replace(stretch=self.scale.stretch[-1:])
        if scale.points is not None:
            scale = scale._replace(points=level_values(levels))
        table, weight, pulled = self.user_table[-1].astype(float), 0 * bias, 0 * bias
        for step in range(_FOLDING_STEPS):
            covariance, mean = table[:, :-1] * (not is_plain), table[:, -1]
            fitted, variance = design @ mean, np.vecdot(design @ covariance, design)
            target = np.divide(pulled, weight, out=0 * bias, where=weight > 0)
            pull, own = leave_out(fitted, variance, weight, target)
            m = fitted - pull * variance + bias
            total = own + np.tensordot(others[:, :, :-1], _second_moment(table), 2)
            bounds = scale.bounds(scale.edges(), nobody, level)
            scores = self.law.score(Cells(*bounds, m, total, np.exp(self.item_log_scale[item])))
            new, target = surrogate(scores, m, None if is_plain else own)
            share = 0.7 if step else 1.0
            weight, pulled = (
                weight + share * (new - weight),
                pulled + share * (new * (target - bias) - pulled),
            )
            equations = design.T @ np.c_[design * weight[:, None], pulled]
            table = self.user_prior.posterior(equations, features)
            if self.stretch_prior is not None:
                equations = scale.equations(nobody, level, scores.slope, scores.by_upper)[0]
                aim = self.stretch_prior.posterior(equations, features)[:, -1]
                scale = scale.toward((scale.stretch + aim) / 2)
        table[:, :-1] *= not is_plain
        return table.astype(np.float32), scale.stretch[0]

    def with_user(self, user: object, item: Codes, level: Codes, levels: list) -> Self:
        users = Ids([*self.users.labels, user])
        row, is_new = users.find([user])[0], len(users) > len(self.users)

        def put(rows: np.ndarray, value: np.ndarray) -> np.ndarray:
            return np.concatenate([rows[:row], value[None], rows[row + (not is_new) :]])

        table, stretch = self._infer_user(item, level, levels)
        scale = self.scale
        if self.stretch_prior is not None:
            scale = scale._replace(stretch=put(scale.stretch, stretch))
        counts = put(np.diff(self.starts), np.array(len(item)))
        before, after = self.rated[: self.starts[row]], self.rated[self.starts[row + 1] :]
        return dataclasses.replace(
            self,
            users=users,
            user_table=put(self.user_table, table),
            scale=scale,
            rated=np.concatenate([before, item, after]),
            starts=np.r_[0, np.cumsum(counts)],
        )


def fitted_model(state: Propagation) -> Model:
    data, ridge, size = state.data, state.settings.ridge, state.settings.rank + 1
    for side in (state.users, state.items):
        for k in range(size):  # rounding leaves them slightly unsymmetric, and files hold half
            side.table[:, k, :k] = side.table[:, :k, k]
        if ridge is not None:
            side.table[-1] = side.table[:-1].mean(0)
    if state.users.prior is None:
        prior = Regression(np.zeros((1, size)), np.eye(size) / (ridge or 1.0))
    else:
        prior = state.users.prior.regression
    return Model(
        data.users,
        data.items,
        data.levels,
        state.learner.law.model,
        state.users.table,
        state.items.table,
        state.item_log_scale,
        state.scale,
        data.item,
        np.searchsorted(data.user, np.arange(len(data.users) + 2)),
        ridge,
        state.pattern,
        prior,
        state.stretch_prior and state.stretch_prior.regression,
    )
