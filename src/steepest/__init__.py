"""Steepest turns a simulator into a controller by policy search.

The names in `__init__.pyi` load on first use, so that loading a policy does not import JAX or MuJoCo.
"""

import lazy_loader

__version__ = "0.5.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
