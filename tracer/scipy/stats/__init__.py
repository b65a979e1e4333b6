"""The common distributions, with the methods and parameters of `scipy.stats`.

A logarithm is -inf outside the support, and NaN where the parameters make no distribution.
"""

# ruff: noqa: F403

import sys
from types import ModuleType

from tracer.scipy.stats import multivariate, samples, univariate
from tracer.scipy.stats.multivariate import *
from tracer.scipy.stats.samples import *
from tracer.scipy.stats.univariate import *

__all__ = [*univariate.__all__, *multivariate.__all__]


def _as_module(name: str) -> ModuleType:
    """Return a distribution's methods as a module, since JAX's programs import them so."""
    module, members = ModuleType(f"{__name__}.{name}"), vars(globals()[name])
    vars(module).update({key: x for key, x in members.items() if not key.startswith("_")})
    return module


sys.modules.update({module.__name__: module for module in map(_as_module, __all__)})
__all__ += samples.__all__
