"""Opening any result that was saved."""

from typing import Any

import numpy as np

import qmix
from qmix import storage

_CLASSES = {
    "fit": "Fit",
    "completion": "Completion",
    "recovery": "Recovery",
    "factorization": "Factorization",
    "pmf": "LowRankPMF",
}


def load(path: storage.FilePath, *, family: type | None = None) -> Any:
    """Reads a result that its `save` wrote. For a family of your own, define it or pass it."""
    record = storage.load(path, _CLASSES)
    try:
        shared = {name: record[name] for name in ("status", "notes", "steps")}
        shared["trace"] = np.array(record["trace"], float)
        return getattr(qmix, _CLASSES[record["kind"]]).from_record(record, family, **shared)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
