"""Options that several models share: the user's, and the compiler's."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray


def check_count(name: str, value: Any, most: float = math.inf) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"The {name} must be a whole number, at least 1, not {value!r}.")
    if int(value) > most:
        raise ValueError(f"The {name} is {value}, and the limit is {most:,}.")
    return int(value)


def compiled(function: Callable, **options: Any) -> Any:
    """`jax.jit` with wide vectors, and at a level that compiles sooner and runs as fast."""
    tuning = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}
    return jax.jit(function, compiler_options=tuning, **options)


def generator(key: PRNGKeyArray | int | None) -> np.random.Generator:
    """NumPy's generator, seeded by a JAX key or a number: drawing with JAX would compile."""
    seed = np.asarray(jax.random.key_data(key)) if isinstance(key, jax.Array) else key or 0
    return np.random.default_rng(seed)
