"""Sums of products, in the form and the precision that each device needs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from qmix.special.arrays import varying_like


def full_precision() -> Any:
    """GPUs and TPUs multiply float32 matrices in fewer bits unless told not to."""
    return jax.default_matmul_precision("highest")


def cpu_tuning() -> dict[str, Any]:
    """Wide vectors run a fifth faster; the lower level compiles sooner and runs as fast."""
    return {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}


def _reduced(left: Array, right: Array) -> Array:
    return (left * right).sum(0)


def _contracted(left: Array, right: Array) -> Array:
    """As a batch of matrix products, whose transposes are several times faster on a CPU."""
    return jnp.einsum("i...,i...->...", left, right, precision="highest")


def _written_out(left: Array, right: Array) -> Array:
    """XLA's CPU reductions are not vectorised; a sum of slices is, and runs ten times faster."""
    total = left[0] * right[0]
    for index in range(1, len(left)):
        total = total + left[index] * right[index]
    return total


def _stored(left: Array, right: Array) -> Array:
    """Behind a branch the sum is computed once, and not again inside each of its uses."""
    shape = jnp.broadcast_shapes(left.shape[1:], right.shape[1:])

    def never(left: Array, right: Array) -> Array:
        return varying_like(jnp.zeros(shape, jnp.result_type(left, right)), left, right)

    return lax.cond(lax.optimization_barrier(jnp.array(True)), _written_out, never, left, right)


@jax.custom_jvp
def combine(left: Array, right: Array) -> Array:
    """Sums left * right over the first axis, broadcasting the others."""
    return lax.platform_dependent(left, right, cpu=_stored, default=_reduced)


@combine.defjvp
def _combine_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    (left, right), (left_dot, right_dot) = primals, tangents
    return combine(left, right), _contracted(left_dot, right) + _contracted(left, right_dot)
