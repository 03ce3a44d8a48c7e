import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

# Compiling is most of the suite's time, and the workers and the command share what they compile.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
_CACHE = Path(__file__).resolve().parents[1] / ".cache" / "jax"
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(_CACHE)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
jax.config.update("jax_compilation_cache_dir", str(_CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
