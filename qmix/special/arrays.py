"""Keeping NumPy float64 out of JAX until it is safe to round."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

Numbers = Any
"""A NumPy or JAX array. Type checkers cannot follow arithmetic that mixes the two."""


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any value holds a JAX array, and otherwise `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)) else np


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values))


def as_array(value: Any) -> Numbers:
    """A floating array that stays in JAX or in NumPy, whichever it came from."""
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan)
    array = namespace(value).asarray(value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise ValueError("Complex values are not supported: give real and imaginary columns.")
    return array if array.dtype in (np.float32, np.float64) else array.astype(float)


def add_origin(origin: Numbers, offset: Numbers) -> Numbers:
    """origin + offset, as NumPy float64 if the origin is and JAX would round it."""
    if (
        namespace(origin) is np
        and origin.dtype != jnp.result_type(origin)
        and not is_traced(offset)
    ):
        return origin + np.asarray(offset)
    return origin + offset
