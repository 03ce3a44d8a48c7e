"""The built-in families by their names in the command line and in saved files."""

from qmix.families.base import AbstractFamily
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
