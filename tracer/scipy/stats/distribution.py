"""The kinds of distribution, which make SciPy's methods from the formulas of a standard form."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array, Concrete
from tracer.numpy.promotion import promote

Method = Callable[..., Array]


class Density(NamedTuple):
    """A density is a formula for its logarithm, and the limits within which that holds."""

    logarithm: Any
    outside: Any = False
    """This is true where the argument lies outside the support."""
    valid: Any = True
    """This is true where the parameters make a distribution."""

    def value(self) -> Array:
        if self.outside is False:
            return _or_nan(self.valid, self.logarithm)
        return _or_nan(self.valid, tnp.where(self.outside, -math.inf, self.logarithm))


class Tails(NamedTuple):
    """These are the masses up to a point and above it, or with `are_logs` their logarithms."""

    below: Any
    above: Any
    are_logs: bool = False

    def mass(self, side: int) -> Any:
        return tnp.exp(self[side]) if self.are_logs else self[side]

    def logarithm(self, side: int) -> Any:
        if self.are_logs:
            return self[side]
        return tnp.where(self[1 - side] < 0.5, tnp.log1p(-self[1 - side]), tnp.log(self[side]))


def _or_nan(valid: Any, value: Array) -> Array:
    return value if valid is True else tnp.where(valid, value, math.nan)


def method_of(compute: Method, names: list[str], **defaults: float) -> Method:
    """Make a function of these parameters, which hands them to `compute` as floats of one dtype."""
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
    """Make a method that ends with `loc` and `scale`, and is NaN unless `scale` > 0."""
    return method_of(lambda *xs: _or_nan(xs[-1] > 0, compute(*xs)), list(names), loc=0, scale=1)


def _exponential_of(logarithm: Method) -> Method:
    return functools.wraps(logarithm)(lambda *args, **kwargs: tnp.exp(logarithm(*args, **kwargs)))


class _Distribution:
    """A distribution has SciPy's methods, which are made from its standard `form`."""

    def __init__(self, name: str, form: Callable[..., Density]) -> None:
        self._form, form.__name__ = form, name
        self._names = list(inspect.signature(form).parameters)
        self.__doc__, self.__module__ = form.__doc__, "tracer.scipy.stats"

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


class _Univariate(_Distribution):
    """The formulas of the distribution function and its inverse are optional.

    `tails(x, *shapes)` gives `Tails`. `quantile(below, above, *shapes)` gives the point that has
    those masses on its sides, of which only the lesser need have all its digits.
    """

    def __init__(
        self,
        name: str,
        form: Callable[..., Density],
        tails: Callable[..., Tails] | None = None,
        quantile: Method | None = None,
    ) -> None:
        super().__init__(name, form)
        self._tails: Any = tails
        self._quantile: Any = quantile
        for side, (mass, inverse) in enumerate([("cdf", "ppf"), ("sf", "isf")]):
            for label, read in [(mass, Tails.mass), (f"log{mass}", Tails.logarithm)] * bool(tails):
                self._offer(label, functools.partial(self._tail, read, side), self._names[0])
            if quantile:
                self._offer(inverse, functools.partial(self._point, side), "q")

    def _offer(self, name: str, compute: Method, first: str) -> None:
        raise NotImplementedError

    def _tail(self, read: Method, side: int, x: Array, *parameters: Array) -> Array:
        *shapes, loc, scale = parameters
        is_valid = self._form(x, *shapes).valid & ~tnp.isnan(x - loc)
        return _or_nan(is_valid, read(self._tails(score(x - loc, scale), *shapes), side))

    def _point(self, side: int, q: Array, *parameters: Array) -> Array:
        *shapes, loc, scale = parameters
        point = self._quantile(*((1 - q, q) if side else (q, 1 - q)), *shapes)
        return _or_nan(self._form(q, *shapes).valid & (q >= 0) & (q <= 1), loc + scale * point)


def score(offset: Array, scale: Array | int) -> Array:
    """Return the z-score. An infinite one, as at an interval's open end, has no derivative."""
    z = offset / scale
    return z if type(z) is Concrete else tnp.where(tnp.isinf(z), prim.stop_gradient(z), z)


class Continuous(_Univariate):
    """A continuous distribution is made from its density of `x` at `loc=0` and `scale=1`."""

    def __init__(self, name: str, form: Callable[..., Density], *formulas: Any) -> None:
        super().__init__(name, form, *formulas)
        self.logpdf = located(self._logpdf, *self._names)
        self.pdf = _exponential_of(self.logpdf)

    def _offer(self, name: str, compute: Method, first: str) -> None:
        setattr(self, name, located(compute, first, *self._names[1:]))

    def _logpdf(self, x: Array, *parameters: Array) -> Array:
        *shapes, loc, scale = parameters
        return self._form((x - loc) / scale, *shapes).value() - tnp.log(scale)


class Discrete(_Univariate):
    """A discrete distribution is made from its mass of a whole `k` >= 0 at `loc=0`."""

    def __init__(self, name: str, form: Callable[..., Density], *formulas: Any) -> None:
        super().__init__(name, form, *formulas)
        self.logpmf = method_of(self._logpmf, self._names, loc=0)
        self.pmf = _exponential_of(self.logpmf)

    def _offer(self, name: str, compute: Method, first: str) -> None:
        setattr(
            self, name, method_of(lambda *xs: compute(*xs, 1), [first, *self._names[1:]], loc=0)
        )

    def _logpmf(self, k: Array, *parameters: Array) -> Array:
        *shapes, loc = parameters
        k = k - loc
        logarithm, outside, valid = self._form(k, *shapes)
        return Density(logarithm, ~is_count(k) | outside, ~tnp.isnan(k) & valid).value()


class Multivariate(_Distribution):
    """A multivariate form takes SciPy's arguments as they are. `kind` is "pdf" or "pmf"."""

    def __init__(self, name: str, form: Callable[..., Density], kind: str) -> None:
        super().__init__(name, form)

        @functools.wraps(form)
        @np.errstate(all="ignore")
        def logarithm(*args: Any, **kwargs: Any) -> Array:
            return form(*args, **kwargs).value()

        setattr(self, f"log{kind}", logarithm)
        setattr(self, kind, _exponential_of(logarithm))


def is_count(k: Array) -> Array:
    return (k >= 0) & (k < math.inf) & (tnp.floor(k) == k)
