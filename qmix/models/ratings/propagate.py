"""Alternating sweeps over items and users, by expectation propagation.

Each rating carries a message: the factors of its user, or in turn of its item, as they would be
without that rating. A half-sweep is then weighted least squares on those messages. Variational
Bayes, which leaves the rating in and pays with a penalty, prunes factors that the data support.
With a fixed ridge nothing is uncertain or left out, and the same sweeps are ECM.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from qmix.models.ratings.blocks import CHUNK, Blocks
from qmix.models.ratings.data import Ratings
from qmix.models.ratings.law import Cells, LawLearner, Scores, Values
from qmix.models.ratings.pattern import find_patterns
from qmix.models.ratings.prior import Prior, Table, solve_ridge
from qmix.models.ratings.start import Start, start_users

# A message is the sender's factors, a 1 that multiplies the receiver's bias, and these.
_TARGET, _WEIGHT, _VARIANCE, _BIAS = -4, -3, -2, -1
_MOST_PERSONAL_LEVELS = 21
_NOISE_SAMPLE = 4 * CHUNK


class Settings(NamedTuple):
    rank: int
    ridge: float | None
    held: set[str]
    learns_thresholds: bool


class Side(NamedTuple):
    """Users or items. The last row of the table has no ratings, and stands for strangers."""

    blocks: Blocks
    table: Table
    prior: Prior | None


class _Record(NamedTuple):
    """What the latest half-sweep over users found for each rating."""

    m: Values
    variance: Values
    slope: Values
    by_upper: Values
    by_scale: Values


def surrogate(scores: Scores, m: Values, variance: Values | None) -> tuple[Values, Values]:
    """The weight and target of each rating, for a side that has that share of m's variance."""
    if variance is None:
        return scores.precision, m + scores.slope / scores.precision
    curvature = np.maximum(scores.curvature, 1e-3 * scores.precision)
    return curvature / np.maximum(1 - curvature * variance, 1e-3), m + scores.slope / curvature


def leave_out(
    fitted: Values, variance: Values, weight: Values, target: Values
) -> tuple[Values, Values]:
    """Each rating's pull on its own fit, per unit of variance, and that variance without it."""
    growth = 1 / np.maximum(1 - weight * variance, 1e-3)
    return weight * (target - fitted) * growth, variance * growth


def _as_records(rows: np.ndarray) -> np.ndarray:
    """NumPy scatters whole rows faster when it sees each as one value."""
    return rows.view(f"V{rows.strides[0]}")[:, 0]


def first_variances(rank: int, spread: float) -> np.ndarray:
    """Unequal, because a factor whose prior starts far too narrow is never found."""
    shares = 1 / np.arange(1, rank + 1)
    return 0.5 * spread * np.sqrt(shares / shares.sum())


class Propagation:
    def __init__(self, data: Ratings, start: Start, settings: Settings):
        self.data, self.settings, self.scale = data, settings, start.scale
        rank, count, spread = settings.rank, len(data.user), start.spread
        self.is_plain = settings.ridge is not None
        self.learner = LawLearner(start.noise, settings.held, has_biases=not self.is_plain)
        shape = (len(data.users) + 1, len(data.items) + 1)
        self.item_log_scale = np.zeros(shape[1], np.float32)
        self.pattern = self.stretch_prior = self.scale_prior = None
        priors = [None, None]
        if not self.is_plain:
            rated = sparse.csr_array((np.ones(count, np.float32), (data.user, data.item)), shape)
            self.pattern, item_pattern = find_patterns(rated)
            features = self.pattern.features(rated), item_pattern.features(rated.T)
            del rated
            variances = np.r_[first_variances(rank, spread), 0.13 * spread**2]
            priors = [Prior(rows, variances, centered=True) for rows in features]
            gaps = len(data.levels) - 2
            if settings.learns_thresholds and 0 < gaps <= _MOST_PERSONAL_LEVELS - 2:
                self.stretch_prior = Prior(features[0], np.full(gaps, 0.05))
                self.scale = self.scale._replace(stretch=np.zeros((shape[0], gaps)))
            if "scatter" not in settings.held:
                self.scale_prior = Prior(features[1], np.full(1, 0.005))
        self.users, self.items = (
            Side(Blocks.of(owner), np.zeros((rows, rank + 1, rank + 2), np.float32), prior)
            for owner, rows, prior in zip((data.user, data.item), shape, priors)
        )
        self.messages = self._first_messages(start)
        self.record = _Record(*np.zeros((5, count + 1), np.float32))
        self.sample = np.sort(
            np.random.default_rng(0).choice(count, min(count, _NOISE_SAMPLE), replace=False)
        )

    def _first_messages(self, start: Start) -> Float[np.ndarray, "ratings+1 rank+5"]:
        data, rank = self.data, self.settings.rank
        bias, factors = start_users(data, start, rank)
        factors *= np.sqrt(first_variances(rank, start.spread)) / 2
        rows = np.zeros((len(bias) + 1, rank + 5), np.float32)
        rows[:-1, :rank], rows[:-1, _WEIGHT] = factors, 1.1 / start.spread**2
        if not self.is_plain:
            rows[:-1, rank], rows[:-1, _BIAS] = 1, bias
        elif abs(level := start.values[data.level].mean()) > start.spread / 2:
            # Without biases, one factor has to carry the overall level.
            rows[:-1, rank - 1] = (level + bias) / np.sqrt(abs(level))
        messages = rows.take(np.append(data.user, np.int32(len(bias))), 0)
        messages[:-1, _TARGET] = start.values[data.level] - messages[:-1, _BIAS]
        return messages

    def _solve(self, side: Side) -> None:
        side.table[:] = 0
        for chunk in side.blocks.chunks():
            message = self.messages.take(chunk.places, 0)
            weighted = np.einsum("bwi,bw->bwi", message[..., :_TARGET], message[..., _WEIGHT])
            chunk.add(weighted.transpose(0, 2, 1) @ message[..., :_WEIGHT], side.table)
        if side.prior is None:
            solve_ridge(side.table, self.settings.ridge or 0.0)
        else:
            side.prior.learn(side.table)

    def _joint_variances(self) -> tuple[Values, Values]:
        """tr(A B) for a user's covariance A and an item's B, as the product of two numbers."""
        rank, tables = self.settings.rank, (self.users.table, self.items.table)
        means = [np.pad(table.mean(0)[:rank, :rank], ((0, 1), (0, 2))) for table in tables]
        by_user, by_item = (
            table.reshape(len(table), -1) @ mean.ravel() for table, mean in zip(tables, means[::-1])
        )
        return by_user, by_item / (np.vdot(*means) or 1)

    def _send(self, side: Side, progress: Callable[[float], None]) -> float:
        """Replaces the messages that this side got by its answers. Gives the log-likelihood."""
        data, rank, count = self.data, self.settings.rank, len(self.data.user)
        by_user, by_item = self._joint_variances()
        edges, item_scale = self.scale.edges(), np.exp(self.item_log_scale)
        total = 0.0
        for chunk in side.blocks.chunks():
            message, own = self.messages.take(chunk.places, 0), side.table.take(chunk.owners, 0)
            product = message[..., :_TARGET] @ own
            message, product = message.reshape(-1, rank + 5), product.reshape(-1, rank + 2)
            fitted = product[:, -1]
            variance = np.einsum("ri,ri->r", product[:, :-1], message[:, :_TARGET])
            pull, own_variance = leave_out(
                fitted, variance, message[:, _WEIGHT], message[:, _TARGET]
            )
            m = fitted - pull * variance + message[:, _BIAS]

            places = chunk.places.ravel()
            user, item, level = (a.take(places, mode="clip") for a in data[:3])
            variance = own_variance + message[:, _VARIANCE] + by_user[user] * by_item[item]
            bounds = self.scale.bounds(edges, user, level)
            scores = self.learner.law.score(Cells(*bounds, m, variance, item_scale[item]))
            weight, target = surrogate(scores, m, None if self.is_plain else message[:, _VARIANCE])

            shape = (*chunk.places.shape, -1)
            shift = np.einsum("ri,r->ri", product[:, :-1], pull).reshape(shape)
            np.subtract(own[:, None, :, -1], shift, out=message.reshape(shape)[..., :_TARGET])
            message[:, _BIAS] = message[:, rank]
            message[:, rank], message[:, _TARGET] = not self.is_plain, target - message[:, _BIAS]
            message[:, _WEIGHT], message[:, _VARIANCE] = weight, own_variance
            _as_records(self.messages)[places] = _as_records(message)
            self.messages[count] = 0
            if side is self.users:
                found = (m, variance, scores.slope, scores.by_upper, scores.by_scale)
                for column, values in zip(self.record, found):
                    column[places] = values
                total += scores.log_mass[places < count].sum(dtype=float)
            progress((chunk.owners[-1] / len(side.table) + (side is self.users)) / 2)
        return total

    def _learn_scale(self) -> None:
        data, record = self.data, _Record(*(column[:-1] for column in self.record))
        if self.settings.learns_thresholds and self.scale.stretch.size:
            table = self.scale.equations(data.user, data.level, record.slope, record.by_upper)
            if self.stretch_prior is None:
                solve_ridge(table, 1.0)
                table[:, :, -1] += 0.3 * (self.scale.stretch - table[:, :, -1])  # or it overshoots
            else:
                self.stretch_prior.learn(table)
            self.scale = self.scale.toward(table[:, :, -1])
            if "scatter" not in self.settings.held:
                self.scale = self.scale.at_first_width()
        if self.scale_prior is not None:
            old, score = self.item_log_scale, record.by_scale - record.by_scale.mean()
            counts = np.bincount(data.item, minlength=len(old))
            squares = np.bincount(data.item, score**2, len(old))
            gram = (squares + counts * squares.sum() / len(score)) / 2
            moment = gram * old + np.bincount(data.item, score, len(old))
            table = np.stack([gram, moment], 1, dtype=np.float32)[:, None]
            self.scale_prior.learn(table)
            new = old + np.clip(table[:, 0, 1] - old, -0.3, 0.3)
            self.item_log_scale = (new - counts @ new / len(score)).astype(np.float32)
        user, item, level, m, variance = (a[self.sample] for a in (*data[:3], *record[:2]))
        bounds = self.scale.bounds(self.scale.edges(), user, level)
        self.learner.step(Cells(*bounds, m, variance, np.exp(self.item_log_scale[item])))

    def sweep(self, progress: Callable[[float], None]) -> float:
        """Updates everything once. Gives the objective, as it was once the factors had moved."""
        total = 0.0
        for side in (self.items, self.users):
            self._solve(side)
            total = self._send(side, progress)
        self._learn_scale()
        progress(1)
        if self.settings.ridge is not None:
            squares = sum(
                np.square(s.table[:, :, -1], dtype=float).sum() for s in (self.items, self.users)
            )
            total -= self.settings.ridge * squares / 2
        return float(total)
