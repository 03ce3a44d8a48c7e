"""A fitted model of ratings as it is saved."""

from typing import Any

import numpy as np

from qmix import storage
from qmix.families.names import family_from_record, family_record
from qmix.models.ratings.ids import Ids, from_json, to_json
from qmix.models.ratings.model import Model
from qmix.models.ratings.pattern import Pattern
from qmix.models.ratings.prior import Regression, Table
from qmix.models.ratings.scale import Scale

_ARRAYS = ("item_log_scale", "rated", "starts")
_TABLES = ("user_table", "item_table")
_GROUPS = {
    "scale": Scale,
    "pattern": Pattern,
    "user_prior": Regression,
    "stretch_prior": Regression,
}


def _upper_half(table: Table) -> np.ndarray:
    rows, columns = np.triu_indices(table.shape[1], m=table.shape[2])
    return table[:, rows, columns]


def _whole(half: np.ndarray, size: int) -> Table:
    rows, columns = np.triu_indices(size, m=size + 1)
    places = np.zeros((size + 1, size + 1), int)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return half.take(places[:-1], 1)


def to_record(model: Model) -> dict[str, Any]:
    record = {
        "users": to_json(model.users.labels),
        "items": to_json(model.items.labels),
        "levels": to_json(model.levels),
        "noise": family_record(model.noise),
        "rank": model.user_table.shape[1] - 1,
        "ridge": model.ridge,
    }
    arrays = {name: getattr(model, name) for name in _ARRAYS}
    arrays |= {name: _upper_half(getattr(model, name)) for name in _TABLES}
    arrays |= {name: (group := getattr(model, name)) and group._asdict() for name in _GROUPS}
    return record | {"arrays": storage.pack(arrays)}


def from_record(record: dict[str, Any], family: Any) -> Model:
    arrays = storage.unpack(record["arrays"])
    arrays |= {name: _whole(arrays[name], record["rank"] + 1) for name in _TABLES}
    arrays |= {name: arrays[name] and group(**arrays[name]) for name, group in _GROUPS.items()}
    model = Model(
        users=Ids(from_json(record["users"])),
        items=Ids(from_json(record["items"])),
        levels=from_json(record["levels"]),
        noise=family_from_record(record["noise"], family),
        ridge=record["ridge"],
        **arrays,
    )
    if (len(model.user_table), len(model.item_table)) != (
        len(model.users) + 1,
        len(model.items) + 1,
    ):
        raise TypeError("the ids do not match the factors")
    return model
