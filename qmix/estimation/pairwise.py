"""Pairwise Gaussian maximum likelihood, from the margins that `fit` starts with."""

from typing import Any, NamedTuple

import numpy as np

from qmix.data.boxes import Boxes, checked_data
from qmix.estimation.batch import estimate_batch
from qmix.estimation.host import host_numerics
from qmix.estimation.setup import known_margins, set_up
from qmix.estimation.start import gaussian_margins
from qmix.families.gaussian import Gaussian
from qmix.integrate.standard import latent_bounds, split_thresholds

_GROUP_ENTRIES = 2**22


class Pairwise(NamedTuple):
    """As in `fit`, a column whose scale the data cannot tell has variance 1."""

    loc: np.ndarray
    covariance: np.ndarray
    correlation: np.ndarray
    thresholds: list[np.ndarray]


def fit_pairs(data: Boxes, loc: Any) -> Pairwise:
    if checked_data(data).covariates is not None:
        raise ValueError("The pairwise estimator takes no covariates.")
    with host_numerics(data.dim):
        fixed = None if loc is None else {"loc": loc}
        setup = set_up(Gaussian, data.replace(is_complex=False), fixed, None)
    if setup.faults and not setup.hopeless:
        raise ValueError(setup.faults[0].partition(". ")[0].rstrip(".") + ".")
    data, start = setup.data, setup.starts[0]
    if setup.left_out.any():
        raise ValueError(f"Column {setup.left_out.argmax()} is constant or empty.")
    lower, upper, _ = latent_bounds(data, start.get("thresholds"))
    known = known_margins(data, start, setup.fixed, setup.pinned)
    mean, deviation = gaussian_margins(lower, upper, data.weights, *known)
    lower, upper = ((side - mean).T / deviation[:, None] for side in (lower, upper))

    correlation, pairs = np.eye(data.dim), np.transpose(np.tril_indices(data.dim, -1))
    fixed = {"loc": 0.0, "scatter": np.where(np.eye(2), 1, np.nan)}
    size = max(_GROUP_ENTRIES // data.rows, 1)
    for group in (pairs[at : at + size] for at in range(0, len(pairs), size)):
        weights = np.broadcast_to(data.weights, (len(group), data.rows))
        boxes = Boxes(lower[group].mT, upper[group].mT, weights)
        found = estimate_batch(Gaussian, boxes, fixed, accuracy=0.03).model.scatter[:, 0, 1]
        correlation[*group.T] = correlation[*group.T[::-1]] = found
    thresholds = split_thresholds(start.get("thresholds"), data.cuts)
    return Pairwise(mean, correlation * deviation * deviation[:, None], correlation, thresholds)
