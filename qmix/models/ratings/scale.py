"""Each user's thresholds, and what the ratings say about them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from qmix.models.ratings.data import Codes
from qmix.models.ratings.law import Values
from qmix.models.ratings.prior import Table


class Scale(NamedTuple):
    """Thresholds, whose gaps each user may stretch.

    Attributes:
        thresholds: Before any stretch.
        pivot: Weights of the average of the thresholds that a stretch leaves in place.
        stretch: The log of the factor on each gap, for each user or for all alike.
        points: The latent value of each level, if ratings are taken as exact.
    """

    thresholds: Float[np.ndarray, " cuts"]
    pivot: Float[np.ndarray, " cuts"]
    stretch: Float[np.ndarray, "#users cuts-1"]
    points: Float[np.ndarray, " levels"] | None

    def _gaps(self) -> tuple[Float[np.ndarray, "#users cuts-1"], Float[np.ndarray, "cuts cuts-1"]]:
        """The gaps, and the derivatives of the thresholds in them."""
        below = np.tri(len(self.thresholds), len(self.thresholds) - 1, -1)
        return np.diff(self.thresholds) * np.exp(self.stretch), below - self.pivot @ below

    def edges(self) -> Float[np.ndarray, "#users levels+1"]:
        cuts = self.thresholds[None]
        if self.stretch.any():
            gaps, slopes = self._gaps()
            cuts = cuts + (gaps - np.diff(cuts)) @ slopes.T
        return np.pad(cuts, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))

    def bounds(self, edges: np.ndarray, user: Codes, level: Codes) -> tuple[Values, Values]:
        if self.points is not None:
            return self.points[level], self.points[level]
        place = level if len(edges) == 1 else user * np.intp(edges.shape[1]) + level
        return edges.take(place), edges.take(place + 1)

    def equations(self, user: Codes, level: Codes, slope: Values, by_upper: Values) -> Table:
        """A Newton step's normal equations for each row of `stretch`."""
        rows, levels = len(self.stretch), len(self.thresholds) + 1
        place = level if rows == 1 else user * np.intp(levels) + level
        by_lower = -slope - by_upper

        def total(values: Values) -> Float[np.ndarray, "rows levels"]:
            return np.bincount(place, values, rows * levels).reshape(rows, levels)

        score = total(by_upper)[:, :-1] + total(by_lower)[:, 1:]
        diagonal = total(by_upper**2)[:, :-1] + total(by_lower**2)[:, 1:]
        beside = total(by_upper * by_lower)[:, 1:-1]
        gaps, slopes = self._gaps()
        across = slopes[:-1, :, None] * slopes[1:, None]
        gram = np.tensordot(diagonal, slopes[:, :, None] * slopes[:, None], 1)
        gram += np.tensordot(beside, across + across.transpose(0, 2, 1), 1)
        gram *= gaps[:, :, None] * gaps[:, None]
        if rows > 1:  # squared scores say too little about a level that the user never gave
            gram += np.multiply.outer(np.bincount(user, minlength=rows) / len(user), gram.sum(0))
            gram /= 2
        moment = gram @ self.stretch[:, :, None] + (score @ slopes * gaps)[:, :, None]
        return np.concatenate([gram, moment], 2, dtype=np.float32)

    def at_first_width(self) -> "Scale":
        """Keeps the average range of the thresholds, which the noise's scale makes redundant."""
        excess = np.average(self.stretch.mean(0), weights=np.diff(self.thresholds))
        return self._replace(stretch=self.stretch - excess)

    def toward(self, stretch: np.ndarray) -> "Scale":
        return self._replace(stretch=self.stretch + np.clip(stretch - self.stretch, -0.5, 0.5))
