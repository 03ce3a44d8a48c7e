"""`complete`: from ratings to a `Completion`."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qmix.estimation.host import host_numerics
from qmix.families.base import AbstractFamily
from qmix.families.gaussian import Gaussian
from qmix.models.ratings.converge import converge
from qmix.models.ratings.data import Ratings, check_ratings
from qmix.models.ratings.law import given_values
from qmix.models.ratings.model import fitted_model
from qmix.models.ratings.propagate import Settings
from qmix.models.ratings.result import Completion
from qmix.models.ratings.start import start_model

DEFAULT_RANK = 15
MAX_RANK = 200
MAX_LEVELS = 128
MAX_BYTES = 64 * 2**30
_STRONG = 0.05


def _checked_rank(rank: Any, data: Ratings) -> int:
    users, items = len(data.users), len(data.items)
    most = min(users, items, MAX_RANK)
    rank = min(DEFAULT_RANK, most) if rank is None else rank
    if not isinstance(rank, numbers.Integral) or not 1 <= int(rank) <= most:
        raise ValueError(
            f"With {users:,} users and {items:,} items, rank must be a whole number from 1 to "
            f"{most}, not {rank!r}."
        )
    rank = int(rank)
    size = 4 * (len(data.user) * (rank + 25) + (users + items) * ((rank + 2) ** 2 + 200))
    if size > MAX_BYTES:
        raise ValueError(
            f"At rank {rank} these ratings need {size / 2**30:.0f} GiB, and the limit is "
            f"{MAX_BYTES // 2**30} GiB. Lower the rank."
        )
    return rank


def fit_ratings(
    data: Ratings,
    *,
    rank: int | None = None,
    family: Any = Gaussian,
    fixed: Any = None,
    thresholds: ArrayLike | None = None,
    exact: bool | None = None,
    ridge: float | None = None,
    progress: bool | None = None,
) -> Completion:
    """`complete`, for ratings that are already checked, and with no warning."""
    notes = list(data.notes)
    if data.level.min() == data.level.max():
        raise ValueError(
            f"Every rating is {data.levels[data.level[0]]!r}, and at least two levels are needed. "
            "For clicks or purchases, add some pairs with a lower level."
        )
    if exact is None and thresholds is None and len(data.levels) > MAX_LEVELS:
        exact = True
        notes.append(f"There are more than {MAX_LEVELS} levels, so ratings were taken as exact.")
    if exact and thresholds is not None:
        raise ValueError("Ratings that are exact have no thresholds: give only one of the two.")
    learns_thresholds = thresholds is None and not exact
    if learns_thresholds and len(data.levels) > MAX_LEVELS:
        raise ValueError(f"Thresholds can be learned for at most {MAX_LEVELS} levels.")
    if ridge is not None and not (isinstance(ridge, numbers.Real) and 0 < float(ridge) < np.inf):
        raise ValueError(f"ridge must be a positive number, not {ridge!r}.")
    kind, given, held = given_values(family, fixed)
    if len(data.levels) == 2 and not exact:
        held.add("scatter")  # one threshold says nothing about the scale
    settings = Settings(_checked_rank(rank, data), ridge, held, learns_thresholds)
    start = start_model(data, kind, given, thresholds, bool(exact))

    with host_numerics(0):
        state, trace, status, remarks = converge(data, start, settings, progress)
    result = Completion(
        status=status,
        notes=remarks + notes,
        steps=len(trace),
        trace=np.array(trace),
        fitted=fitted_model(state),
    )
    if rank is None and result.rank == DEFAULT_RANK and result.strengths()[-1] > _STRONG:
        result.notes.append(
            f"All {DEFAULT_RANK} factors are strong, so a higher rank may predict better."
        )
    return result


def complete(
    users: Any,
    items: Any,
    ratings: Any,
    *,
    rank: int | None = None,
    family: type[AbstractFamily] | AbstractFamily = Gaussian,
    fixed: Any = None,
    levels: Any = None,
    thresholds: ArrayLike | None = None,
    exact: bool | None = None,
    ridge: float | None = None,
    duplicates: str = "error",
    progress: bool | None = None,
) -> Completion:
    """Fits a low-rank model to ratings, for predicting those that are missing.

    A rating is the cell in which m + noise falls, where m is a user's bias plus an item's plus the
    product of their factors. Priors, users' thresholds and items' noise levels are learned.

    Args:
        users, items: The id of each rating's user and item: any hashable values.
        ratings: Numbers, or labels whose order `levels` gives. NaN and None are left out.
        rank: The most factors. By default 15; those that the data do not support fade away.
        family: The noise: a class, or a one-dimensional instance to start from.
        fixed: Parameters of the noise to hold: values by name, names in the instance, or True.
        levels: All levels in order. By default the distinct ratings.
        thresholds: The cuts between levels, the same for every user. By default they are learned.
        exact: Takes ratings as the latent values themselves. The default above 128 levels.
        ridge: Fits the plain model instead: no biases or priors, and a penalty of ridge / 2 times
            the sum of the squared factors.
        duplicates: "last" keeps the last rating of a pair that has several.
        progress: Shows a bar. By default only on a terminal, after two seconds.
    """
    return fit_ratings(
        check_ratings(users, items, ratings, levels, duplicates),
        rank=rank,
        family=family,
        fixed=fixed,
        thresholds=thresholds,
        exact=exact,
        ridge=ridge,
        progress=progress,
    ).warned()
