"""A program is Python source, so that a failure can be read and run again."""

import functools
import itertools
import zlib
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

import tracer
import tracer.numpy as tnp
from tests import references
from tracer import lax, nn, ops
from tracer.scipy import linalg, special, stats


def random_array(name, shape, dtype, seed):
    """Floats are normal. Integers are a mix of small, extreme and arbitrary ones."""
    rng, dtype = np.random.default_rng([seed, zlib.crc32(name.encode())]), np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    small = rng.integers(max(least, -3), 10, shape, dtype)
    extreme = rng.choice(np.array([least, greatest], dtype), shape)
    arbitrary = rng.integers(least, greatest, shape, dtype, endpoint=True)
    return np.asarray(np.choose(rng.integers(4, size=shape), [small, small, extreme, arbitrary]))


def of_floats(function, arguments):
    """`function` of a list of only the float arguments, giving only float results; and the list."""

    def restricted(floats):
        given = iter(floats)
        results = function(*[next(given) if x.dtype.kind == "f" else x for x in arguments])
        return [y for y in results if y.dtype.kind == "f"]

    return restricted, [x for x in arguments if x.dtype.kind == "f"]


def gradient(function):
    def transformed(*arguments):
        restricted, floats = of_floats(function, arguments)
        value, gradients = tracer.value_and_grad(
            lambda floats: sum((tnp.sin(y).sum() for y in restricted(floats)), 0.0)
        )(floats)
        return [value, *gradients]

    return transformed


def tangent(function):
    def transformed(*arguments):
        restricted, floats = of_floats(function, arguments)
        return tracer.tree.leaves(tracer.jvp(restricted, [floats], [[*map(tnp.cos, floats)]]))

    return transformed


def batched(vmap, *axes):
    """The arguments take their batch axes from `axes` in turn."""
    return lambda function: (
        lambda *arguments: vmap(function, tuple(cycled(axes, len(arguments))))(*arguments)
    )


def cycled(items, count):
    return itertools.islice(itertools.cycle(items), count)


def looped(function, in_axes=0):
    """What `vmap` should give."""

    def run(*arguments):
        axes = in_axes if isinstance(in_axes, tuple) else [in_axes] * len(arguments)
        pairs = list(zip(arguments, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        rows = [
            function(*[x if axis is None else tnp.moveaxis(x, axis, 0)[i] for x, axis in pairs])
            for i in range(size)
        ]
        return tracer.tree.map(lambda *column: tnp.stack(column), *rows)

    return run


def with_own_jvp(function):
    custom = tracer.custom_jvp(function)
    custom.defjvp(functools.partial(tracer.jvp, function))
    return custom


def with_own_vjp(function):
    custom = tracer.custom_vjp(function)
    custom.defvjp(lambda x: (function(x), x), lambda x, y: tracer.vjp(function, x)[1](y))
    return custom


def halved(x):
    return lax.custom_linear_solve(lambda y: 2 * y, x, lambda _, b: b / 2, symmetric=True)


def through_python(x):
    """`~x`, by way of both kinds of callback."""
    tracer.debug.callback(lambda _: None, x)
    return tracer.pure_callback(np.invert, x, x, vmap_method="expand_dims")


_MODULES = dict(np=np, tracer=tracer, tnp=tnp, nn=nn, ops=ops)
_MODULES |= dict(linalg=linalg, special=special, stats=stats)
_WRAPPERS = dict(
    jit=tracer.jit,
    checkpoint=tracer.checkpoint,
    with_own_jvp=with_own_jvp,
    with_own_vjp=with_own_vjp,
)
SCOPE = _MODULES | _WRAPPERS | dict(lax=lax, vmap=tracer.vmap, through_python=through_python)
SCOPE |= dict(gradient=gradient, tangent=tangent, batched=batched, halved=halved)
PLAIN_SCOPE = SCOPE | dict.fromkeys(_WRAPPERS, lambda function: function)
"""The reference's, in which Python runs the loops, branches and batches."""
PLAIN_SCOPE |= dict(lax=SimpleNamespace(**vars(lax) | references.CONTROL_FLOW), vmap=looped)
PLAIN_SCOPE |= dict(through_python=tnp.invert, halved=lambda x: x / 2)


@dataclass(frozen=True)
class Program:
    source: str
    """It defines `program`, which gives a list of arrays."""
    inputs: dict
    """The shape and dtype of each argument, by name."""
    seed: int = 0

    def define(self, scope=SCOPE):
        """A new function, for which nothing has been compiled."""
        scope = dict(scope)
        exec(self.source, scope)
        return scope["program"]

    def arguments(self):
        return [random_array(name, *type, self.seed) for name, type in self.inputs.items()]

    def __repr__(self):
        return f'Program(\n    """\n{self.source}\n""",\n    {self.inputs},\n    {self.seed},\n)'
