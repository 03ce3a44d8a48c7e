"""Coordinates for the shape parameters that are being estimated."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from qmix.ecm.constraints import scale_shapes
from qmix.families.base import AbstractFamily
from qmix.families.mixing import AbstractMixing
from qmix.families.parameters import Values, with_values
from qmix.families.shape import Shape, shapes_of
from qmix.special.arrays import Numbers, namespace


@dataclasses.dataclass(frozen=True)
class ShapeChart:
    """Unconstrained coordinates, one for each name in `free`.

    Where the scale of z is redundant, `anchor` names a parameter that gets no coordinate. The
    others are read at the scale where it is 1, and z is then rescaled to keep E log z as it is,
    so that a step in shape does not also change the scale. For the hyperbolic families the
    coordinate of gamma is then log(delta gamma).
    """

    family: type[AbstractFamily]
    free: tuple[str, ...]
    anchor: str | None

    @staticmethod
    def of(family: type[AbstractFamily], held: Any, redundant: bool) -> "ShapeChart":
        shapes = shapes_of(family)
        free = [name for name in shapes if not held[name]]
        anchor = next(name for name in free if shapes[name].scaling) if redundant else None
        return ShapeChart(family, tuple(name for name in free if name != anchor), anchor)

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        return shapes_of(self.family)

    @functools.cached_property
    def box(self) -> Float[np.ndarray, "2 free"]:
        return np.array([self.shapes[name].box for name in self.free]).reshape(-1, 2).T

    @functools.cached_property
    def starts(self) -> Float[np.ndarray, " free"]:
        """The coordinates of each parameter's default start."""
        shapes = [self.shapes[name] for name in self.free]
        return np.array([shape.unconstrain(np.array(shape.start)) for shape in shapes])

    def encode(self, values: Values) -> Numbers:
        shapes = self.shapes
        if self.anchor:
            factor = values[self.anchor] ** (-1 / shapes[self.anchor].scaling)
            values = scale_shapes(values, shapes, factor)
        coordinates = [shapes[name].unconstrain(values[name]) for name in self.free]
        return namespace(coordinates).array(coordinates).T

    def decode(self, coordinates: Array, family: AbstractFamily, center: Numbers) -> Values:
        """All shape parameters; those that are held come from `family`."""
        shapes = self.shapes
        values = {name: getattr(family, name) for name in shapes}
        values |= {name: shapes[name].constrain(c) for name, c in zip(self.free, coordinates)}
        if not self.anchor:
            return values
        values[self.anchor] = jnp.ones((), coordinates.dtype)
        factor = jnp.exp(center - with_values(family, values).mixing().center)
        return scale_shapes(values, shapes, factor)

    def linearize(
        self, coordinates: Array, family: AbstractFamily, center: Numbers
    ) -> tuple[Float[Array, "leaves free"], tuple[Values, AbstractMixing]]:
        """The derivatives of the mixing law's leaves, the shape parameters, and that law."""

        def leaves(coordinates: Array) -> tuple[Array, tuple[Values, AbstractMixing]]:
            values = self.decode(coordinates, family, center)
            mixing = with_values(family, values).mixing()
            return ravel_pytree(mixing)[0].astype(coordinates.dtype), (values, mixing)

        return jax.jacfwd(leaves, has_aux=True)(coordinates)
