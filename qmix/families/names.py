"""The built-in families by their names in the command line and in saved files."""

from typing import Any

import numpy as np

from qmix.families.base import AbstractFamily, field_names
from qmix.families.gaussian import Gaussian
from qmix.families.hyperbolic import GeneralizedHyperbolic, Hyperbolic, NormalInverseGaussian
from qmix.families.student import SkewT, StudentT

FAMILIES: dict[str, type[AbstractFamily]] = {
    "gaussian": Gaussian,
    "t": StudentT,
    "skew-t": SkewT,
    "hyperbolic": Hyperbolic,
    "nig": NormalInverseGaussian,
    "gh": GeneralizedHyperbolic,
}


def family_named(name: str) -> type[AbstractFamily]:
    if name.lower() not in FAMILIES:
        raise ValueError(f"Unknown family {name!r}. The families are {', '.join(FAMILIES)}.")
    return FAMILIES[name.lower()]


def name_of(family: type[AbstractFamily]) -> str:
    return next((name for name, known in FAMILIES.items() if known is family), family.__name__)


def find_family(name: str) -> type[AbstractFamily]:
    """The inverse of `name_of`. It looks among the classes already defined, and imports none."""
    if name in FAMILIES:
        return FAMILIES[name]
    classes = AbstractFamily.__subclasses__()
    for family in classes:
        classes.extend(family.__subclasses__())
    if found := [family for family in classes if family.__name__ == name]:
        return found[-1]
    raise ValueError(f"The family {name!r} is not defined. Import it, or pass it as family=.")


def family_record(model: AbstractFamily) -> dict[str, Any]:
    """A model as it is saved."""
    fields = {name: getattr(model, name) for name in field_names(model)}
    return {"family": name_of(type(model))} | fields


def family_from_record(record: dict[str, Any], family: type[AbstractFamily] | None) -> Any:
    family = family or find_family(record["family"])
    return family(**{name: np.array(record[name], float) for name in field_names(family)})
