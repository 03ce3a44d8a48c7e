"""Maximum likelihood from quantized, censored, rounded and ordinal data, in JAX."""

import lazy_loader

# Importing JAX takes seconds, which `qmix --help` must not pay. The names are in __init__.pyi.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("numpyro", "plot", "sklearn")]  # pyright: ignore
