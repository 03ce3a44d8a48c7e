"""Options that several models share: the user's, and the compiler's."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from qmix.estimation.host import as_seed
from qmix.special.sums import cpu_tuning


def check_count(name: str, value: Any, most: float = math.inf) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"The {name} must be a whole number, at least 1, not {value!r}.")
    if int(value) > most:
        raise ValueError(f"The {name} is {value}, and the limit is {most:,}.")
    return int(value)


def compiled(function: Callable, **options: Any) -> Any:
    """`jax.jit`, tuned if it is for the CPU. The device is looked up at the first call."""

    @functools.cache
    def jitted() -> Callable:
        tuning = cpu_tuning() if jax.default_backend() == "cpu" else None
        return jax.jit(function, compiler_options=tuning, **options)

    return functools.wraps(function)(lambda *args, **keywords: jitted()(*args, **keywords))


def generator(key: PRNGKeyArray | int | None) -> np.random.Generator:
    """NumPy's generator, seeded by a JAX key or a number: drawing with JAX would compile."""
    return np.random.default_rng(as_seed(key))
