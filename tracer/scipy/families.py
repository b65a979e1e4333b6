"""Turning the standard form of a distribution into an object with SciPy's methods."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.numpy.promotion import promote

Method = Callable[..., Array]


class Density(NamedTuple):
    """A formula for a log-density, and the limits within which it holds."""

    logarithm: Any
    outside: Any = False
    """Where the argument lies outside the support."""
    valid: Any = True
    """Where the parameters make a distribution."""

    def value(self) -> Array:
        if self.outside is False:
            return _or_nan(self.valid, self.logarithm)
        return _or_nan(self.valid, tnp.where(self.outside, -math.inf, self.logarithm))


def _or_nan(valid: Any, value: Array) -> Array:
    return value if valid is True else tnp.where(valid, value, math.nan)


def _method(compute: Method, names: list[str], **defaults: float) -> Method:
    """A function of these parameters, which hands them to `compute` as floats of one dtype."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    required = [inspect.Parameter(name, kind) for name in names]
    optional = [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
    signature = inspect.Signature(required + optional)

    @np.errstate(all="ignore")
    def method(*args: Any, **kwargs: Any) -> Array:
        if kwargs or not 0 <= len(args) - len(names) <= len(defaults):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = bound.args
        left_out = list(defaults.values())[len(args) - len(names) :]
        return compute(*promote(*args, *left_out, floating=True))

    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


def located(compute: Method, *names: str) -> Method:
    """`compute`, which ends with `loc` and `scale`, as a method that is NaN unless `scale` > 0."""
    return _method(lambda *xs: _or_nan(xs[-1] > 0, compute(*xs)), list(names), loc=0, scale=1)


def _exponential_of(logarithm: Method) -> Method:
    return functools.wraps(logarithm)(lambda *args, **kwargs: tnp.exp(logarithm(*args, **kwargs)))


class _Distribution:
    def __init__(self, form: Callable[..., Density]) -> None:
        self._form = form
        self._names = list(inspect.signature(form).parameters)
        self.__doc__, self.__module__ = form.__doc__, form.__module__

    def __setattr__(self, name: str, value: Any) -> None:
        """Give each method the name by which pickle finds it."""
        if not name.startswith("_"):
            value.__module__, value.__qualname__ = self.__module__, f"{self._form.__name__}.{name}"
        super().__setattr__(name, value)

    def __reduce__(self) -> str:
        return self._form.__name__

    def __repr__(self) -> str:
        return f"tracer.scipy.stats.{self._form.__name__}"

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        method = "logpdf" if hasattr(self, "logpdf") else "logpmf"
        raise TypeError(
            f"{self!r} cannot be frozen with its parameters.\n"
            f"Pass them with the argument, as in `{self._form.__name__}.{method}(x, ...)`."
        )


class Continuous(_Distribution):
    """Made from the density at `loc=0` and `scale=1`, as a function of `x` and the shapes."""

    def __init__(self, form: Callable[..., Density]) -> None:
        super().__init__(form)
        self.logpdf = located(self._logpdf, *self._names)
        self.pdf = _exponential_of(self.logpdf)

    def _logpdf(self, x: Array, *parameters: Array) -> Array:
        *shapes, loc, scale = parameters
        return self._form((x - loc) / scale, *shapes).value() - tnp.log(scale)


class Discrete(_Distribution):
    """Made from the mass at `loc=0`, as a function of a whole `k` >= 0 and the shapes."""

    def __init__(self, form: Callable[..., Density]) -> None:
        super().__init__(form)
        self.logpmf = _method(self._logpmf, self._names, loc=0)
        self.pmf = _exponential_of(self.logpmf)

    def _logpmf(self, k: Array, *parameters: Array) -> Array:
        *shapes, loc = parameters
        k = k - loc
        logarithm, outside, valid = self._form(k, *shapes)
        return Density(logarithm, ~is_count(k) | outside, ~tnp.isnan(k) & valid).value()


class Multivariate(_Distribution):
    """Made from a function that takes SciPy's arguments as they are. `kind` is pdf or pmf."""

    def __init__(self, form: Callable[..., Density], kind: str) -> None:
        super().__init__(form)

        @functools.wraps(form)
        @np.errstate(all="ignore")
        def logarithm(*args: Any, **kwargs: Any) -> Array:
            return form(*args, **kwargs).value()

        setattr(self, f"log{kind}", logarithm)
        setattr(self, kind, _exponential_of(logarithm))


def is_count(k: Array) -> Array:
    return (k >= 0) & (k < math.inf) & (tnp.floor(k) == k)
