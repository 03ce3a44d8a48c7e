"""Maximum likelihood from quantized, censored, rounded and ordinal data, in JAX."""

import lazy_loader

# Importing JAX takes seconds, which `qmix --help` must not pay. The names are in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
