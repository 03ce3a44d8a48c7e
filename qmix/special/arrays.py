"""Keeping NumPy float64 out of JAX until it is safe to round."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

Module = TypeVar("Module")

Numbers = Any
"""A NumPy or JAX array. Type checkers cannot follow arithmetic that mixes the two."""


def namespace(*values: Any) -> Any:
    """`jax.numpy` if any value holds a JAX array, and otherwise `numpy`."""
    for leaf in jax.tree.leaves(values):
        if type(leaf) is not np.ndarray and isinstance(leaf, jax.Array):  # the second is slow
            return jnp
    return np


def replaced(module: Module, changes: dict[str, Any]) -> Module:
    """A copy of a frozen module with some fields changed, without its checks."""
    changed = object.__new__(type(module))
    vars(changed).update(vars(module) | changes)
    return changed


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values))


def varying_like(tree: Any, *others: Any) -> Any:
    """Under `shard_map`, types a loop's first state as varying over the devices as `others` do."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    never = sum(jnp.zeros_like(leaf, np.int32, shape=()) for leaf in jax.tree.leaves(others)) != 0
    return jax.tree.map(lambda leaf: lax.select(never, jnp.asarray(leaf), jnp.asarray(leaf)), tree)


def as_array(value: Any) -> Numbers:
    """A floating array that stays in JAX or in NumPy, whichever it came from."""
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(float), np.nan)
    array = namespace(value).asarray(value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise ValueError("These values must be real, not complex.")
    return array if array.dtype in (np.float32, np.float64) else array.astype(float)


def is_complex(value: Any) -> bool:
    try:
        return bool(namespace(value).iscomplexobj(value))
    except ValueError:  # ragged, which the conversion to an array reports
        return False


def real_and_imaginary(value: Any) -> tuple[Numbers, Numbers]:
    """Both parts of a complex array. Where either is NaN, so is the other."""
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value, np.nan)
    xp = namespace(value)
    array = xp.asarray(value)
    gap = xp.isnan(array)
    return xp.where(gap, np.nan, array.real), xp.where(gap, np.nan, array.imag)


def add_origin(origin: Numbers, offset: Numbers) -> Numbers:
    """origin + offset, as NumPy float64 if the origin is and JAX would round it."""
    if (
        namespace(origin) is np
        and origin.dtype != jnp.result_type(origin)
        and not is_traced(offset)
    ):
        return origin + np.asarray(offset)
    return origin + offset
