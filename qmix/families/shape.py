"""Shape parameters: how a family declares them, and their unconstrained coordinates."""

import dataclasses
from typing import Any, Literal, NamedTuple

import equinox as eqx
import numpy as np

from qmix.special.arrays import Numbers, as_array, namespace

Domain = Literal["positive", "real", "probability"]

_DEFAULT_LIMITS = {
    "positive": (1e-4, 1e4),
    "real": (-100.0, 100.0),
    "probability": (1e-6, 1 - 1e-6),
}


class Shape(NamedTuple):
    start: float
    domain: Domain
    limits: tuple[float, float]
    scaling: float

    def unconstrain(self, value: Numbers) -> Numbers:
        xp = namespace(value)
        if self.domain == "real":
            return xp.arcsinh(value)
        return xp.log(value if self.domain == "positive" else value / (1 - value))

    def constrain(self, coordinate: Numbers) -> Numbers:
        xp = namespace(coordinate)
        if self.domain == "real":
            return xp.sinh(coordinate)
        return xp.exp(coordinate) if self.domain == "positive" else 1 / (1 + xp.exp(-coordinate))

    @property
    def box(self) -> np.ndarray:
        """The limits, unconstrained."""
        return self.unconstrain(np.array(self.limits))


def shape_field(
    start: float,
    domain: Domain = "positive",
    *,
    limits: tuple[float, float] | None = None,
    scaling: float = 0.0,
) -> Any:
    """Declares a scalar field of a family as a shape parameter, to be estimated.

    Args:
        start: Where a fit starts it.
        domain: The values that it can take.
        limits: The range searched. A fit that ends on a limit reports "boundary".
        scaling: If multiplying z by c stays in the family, the power of c that multiplies this
            field. Fits use it to remove that redundancy.
    """
    shape = Shape(start, domain, limits or _DEFAULT_LIMITS[domain], scaling)
    return eqx.field(converter=as_array, kw_only=True, metadata={"shape": shape})


def shapes_of(family: Any) -> dict[str, Shape]:
    """The shape parameters of a family or its class, by name."""
    return {
        f.name: f.metadata["shape"] for f in dataclasses.fields(family) if "shape" in f.metadata
    }
