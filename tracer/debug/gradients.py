"""`check_grads`: comparing a function's derivatives with finite differences."""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tracer.autodiff.api import jvp, vjp
from tracer.core import tree
from tracer.core.context import entry_point
from tracer.core.dtypes import is_inexact
from tracer.core.errors import DTypeError
from tracer.core.graph import NumpyArray, Type
from tracer.core.tracing import to_array
from tracer.transforms.arguments import Arguments, Function, require_callable

# The step and the tolerance, by the size of the narrowest float. Each step is near the cube root
# of the rounding error, which balances that with the error of a central difference.
_DEFAULTS = {8: (1e-6, 1e-5), 4: (2e-3, 1e-2)}
_MODES = ("fwd", "rev")
# Not a usual one, or the direction might be the very argument, along which a mistake can vanish.
_SEED = 0x7ACE5


@entry_point
def check_grads(
    f: Function,
    args: Sequence[Any],
    order: int,
    modes: Collection[str] = _MODES,
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Raise `AssertionError` unless the derivatives of `f` at `args` match finite differences.

    Each of `modes` is compared along a random direction, which is the same on every run, and then
    its own derivatives are, up to `order`. An error may be `atol`, or `rtol` times the size of
    the slopes. `eps` is the step. Arguments and results that are not floats are left out.
    """
    require_callable("check_grads", f)
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"`check_grads` needs a tuple of arguments, got {type(args).__name__}.\n"
            "For one argument, write `check_grads(f, (x,), order)`."
        )
    if operator.index(order) < 1 or not modes or not set(modes) <= set(_MODES):
        raise ValueError(
            f"`check_grads` needs an order of 1 or more and modes among {_MODES}, got {order} and "
            f"{modes!r}."
        )
    if eps is not None and not 0 < eps < math.inf:
        raise ValueError(f"`check_grads` needs a positive, finite step `eps`, got {eps}.")
    arguments = Arguments("check_grads", f, args, {})
    leaves = [arguments.array(index) for index in range(len(arguments.leaves))]
    floats = [index for index, x in enumerate(leaves) if is_inexact(x.dtype)]

    def flat(*values: Any) -> list[Any]:
        given = dict(zip(floats, map(to_array, values), strict=True))
        result = arguments.call([given.get(index, x) for index, x in enumerate(leaves)])
        return [x for x in map(to_array, tree.leaves(result)) if is_inexact(x.dtype)]

    if not floats:
        raise DTypeError("`check_grads` needs a float argument, got none.\nWrite 3.0 for 3.")
    _GradientCheck(modes, atol, rtol, eps).run(
        flat, _values([leaves[i] for i in floats]), order, "f"
    )


class _GradientCheck:
    """This holds the modes, tolerances and random directions of one call of `check_grads`."""

    def __init__(
        self, modes: Collection[str], atol: float | None, rtol: float | None, eps: float | None
    ) -> None:
        self.modes, self.given = modes, (atol, rtol, eps)
        self.generator = np.random.default_rng(_SEED)

    def run(self, function: Function, args: list[NumpyArray], order: int, name: str) -> None:
        """Check `function`, which takes float arrays and gives a list of them, up to `order`."""
        count, tangents = len(args), self.directions(args)

        def forward(*both: Any) -> Any:
            return jvp(function, both[:count], both[count:])[1]

        def reverse(*both: Any) -> Any:
            return list(vjp(function, *both[:count])[1](list(both[count:])))

        def moved(step: float) -> list[NumpyArray]:
            pairs = zip(args, tangents, strict=True)
            return _values(function(*[np.asarray(x + step * t) for x, t in pairs]))

        atol, rtol, step = self.settings(args)
        ahead = moved(step)
        if (narrower := self.settings(args + ahead)) != (atol, rtol, step):
            atol, rtol, step = narrower
            ahead = moved(step)
        pairs = zip(ahead, moved(-step), strict=True)
        slopes = [np.asarray((a - b) / (2 * step)) for a, b in pairs]
        cotangents = self.directions(slopes)

        if "fwd" in self.modes:
            results = _like(f"jvp({name})", forward(*args, *tangents), slopes)
            for found, slope in zip(results, slopes, strict=True):
                size = np.abs(slope).max(initial=0, where=np.isfinite(slope))
                _compare(f"jvp({name})", found, slope, max(atol, rtol * size))
        if "rev" in self.modes:
            found = _inner(_like(f"vjp({name})", reverse(*args, *cotangents), args), tangents)
            allowed = max(atol, rtol * math.sqrt(_inner(slopes, [x.conj() for x in slopes])))
            _compare(f"vjp({name})", found, _inner(slopes, cotangents), allowed)
        if order > 1 and "fwd" in self.modes:
            self.run(forward, args + tangents, order - 1, f"jvp({name})")
        if order > 1 and "rev" in self.modes:
            self.run(reverse, args + cotangents, order - 1, f"vjp({name})")

    def directions(self, likes: list[NumpyArray]) -> list[NumpyArray]:
        def drawn(x: NumpyArray) -> Any:
            parts = self.generator.standard_normal((1 + (x.dtype.kind == "c"), *x.shape))
            return parts[0] + 1j * parts[1] if x.dtype.kind == "c" else parts[0]

        return [np.asarray(drawn(x), x.dtype) for x in likes]

    def settings(self, values: list[NumpyArray]) -> tuple[float, ...]:
        step, tolerance = _DEFAULTS[min(x.real.itemsize for x in values)]
        pairs = zip(self.given, (tolerance, tolerance, step), strict=True)
        return tuple(default if given is None else given for given, default in pairs)


def _values(arrays: Sequence[Any]) -> list[NumpyArray]:
    return [np.asarray(x) for x in arrays]


def _like(name: str, derivatives: Sequence[Any], likes: list[NumpyArray]) -> list[NumpyArray]:
    found, expected = ([Type(x.shape, x.dtype) for x in xs] for xs in (derivatives, likes))
    if found != expected:
        raise AssertionError(f"`{name}` must give {expected}, got {found}.")
    return _values(derivatives)


def _inner(xs: list[NumpyArray], ys: list[NumpyArray]) -> NumpyArray:
    """Pair cotangents with tangents, which for complex ones takes no conjugate."""
    return np.asarray(sum(np.sum(x.astype(complex) * y).real for x, y in zip(xs, ys, strict=True)))


def _compare(name: str, found: NumpyArray, expected: NumpyArray, allowed: float) -> None:
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(found - expected), nan=np.inf)
    if errors.size and not errors.max() <= allowed:
        worst = np.unravel_index(errors.argmax(), errors.shape)
        raise AssertionError(
            f"`{name}` gives {found[worst]:.8g} along a random direction, where finite "
            f"differences give {expected[worst]:.8g}. They may differ by {allowed:.2g}.\n"
            "Mend the rule, or if the function has a kink or is not finite near these arguments, "
            "check it elsewhere."
        )
