"""The numerical settings of the eager layer, which last only as long as a call."""

import contextlib
import functools
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from threadpoolctl import ThreadpoolController

_THREADED_DIM = 50


def as_seed(key: PRNGKeyArray | int | None) -> int:
    if key is None or isinstance(key, int | np.integer):
        return int(key or 0)
    words = np.asarray(jax.random.key_data(key)).ravel()
    return int.from_bytes(words.astype(">u4").tobytes())


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _on_cpu() -> contextlib.AbstractContextManager:
    """Tiny float64 programs stay off an accelerator. The rows are put there explicitly."""
    platforms = jax.config.jax_platforms  # pyright: ignore[reportAttributeAccessIssue]
    if jax.default_backend() == "cpu" or "cpu" not in (platforms or "cpu"):
        return contextlib.nullcontext()
    return jax.default_device(jax.local_devices(backend="cpu")[0])


@contextlib.contextmanager
def host_numerics(dim: int) -> Iterator[None]:
    """float64, and one BLAS thread: after each small product, idle ones spin on XLA's cores."""
    limit = 1 if dim < _THREADED_DIM else None
    with jax.enable_x64(True), _on_cpu(), _thread_pools().limit(limits=limit, user_api="blas"):
        yield
