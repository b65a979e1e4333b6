"""Rows for calls, loops, branches and special derivatives."""

import functools

import numpy as np

import tracer
import tracer.numpy as tnp
from tests.operations import (
    BINARY,
    SUMS,
    TABLES,
    position,
    row,
    spelt,
)
from tracer import distributed

row("jit", lambda xp, x, y: xp.jit(lambda a: (a * y, a))(x), BINARY)


# Loops and branches
def scan(xp, x, y, reverse):
    def step(carry, row):
        return (carry[1], xp.maximum(carry[0] * row, y[0])), carry[0] + row

    return xp.lax.scan(step, (y[0], y[-1]), x, reverse=reverse)


def while_loop(xp, x, y):
    def step(carry):
        return carry[0] + 1, xp.tanh(carry[1] + y)

    return xp.lax.while_loop(lambda carry: carry[0] < position(y, 6), step, (0, x))[1]


def fori_loop(xp, x, y, count):
    rows = xp.asarray(y)
    return xp.lax.fori_loop(0, count(y), lambda i, z: xp.at(z)[i].add(z[i - 1] * rows[i]), x)


def branches(y):
    return [lambda x: x * y, lambda x: x + x, lambda x: y]


LOOPS = {"shapes": TABLES[:3], "domain": (-1.3, 1.3), **SUMS}
row("scan", functools.partial(scan, reverse=False), **LOOPS)
row("scan-reverse", functools.partial(scan, reverse=True), **LOOPS)
row("map", lambda xp, x, y: xp.lax.map(lambda row: row * y[0], x), **LOOPS)
row("while_loop", while_loop, kinds="f", **LOOPS)
row("fori_loop", functools.partial(fori_loop, count=len), **LOOPS)
row("fori_loop-traced", functools.partial(fori_loop, count=lambda y: position(y, len(y))), **LOOPS)
row("cond", lambda xp, x, y: xp.lax.cond(position(y, 2) > 0, *branches(y)[:2], x), **LOOPS)
row("switch", lambda xp, x, y: xp.lax.switch(position(y, 5) - 1, branches(y), x), **LOOPS)


# Calls to the host and special derivatives, each against the plain formula
@tracer.custom_jvp
def sine_on_host(x):
    tracer.debug.callback(np.sin, x)
    return tracer.pure_callback(np.sin, x, x)


@tracer.custom_vjp
def sine_in_reverse(x):
    return tnp.sin(x)


sine_on_host.defjvps(lambda t, result, x: tnp.cos(x) * t)
sine_in_reverse.defvjp(lambda x: (sine_in_reverse(x), x), lambda x, g: (tnp.cos(x) * g,))


def alone(x):
    """tests/distributed has them with several ranks."""
    return distributed.all_mean(tnp.sin(distributed.broadcast(distributed.all_gather(x)[0])))


def repeated_alone(x):
    return tracer.grad(tracer.checkpoint(lambda x: tnp.sin(distributed.all_sum(x)).sum()))(x)


spelt("callbacks", sine_on_host.fun, np.sin, differentiable=False)
spelt("custom_jvp", sine_on_host, np.sin)
spelt("custom_vjp", sine_in_reverse, np.sin)
spelt(
    "custom_vjp-forward",
    lambda x: tracer.jvp(sine_in_reverse, (x,), (x,))[1],
    lambda x: np.cos(x) * x,
)
spelt(
    "masked-gradient",
    lambda x: tracer.grad(lambda w: tnp.where(x.ravel() > 0, x.reshape(-1, 1) @ w, 0).sum())(
        tnp.ones(1, x.dtype)
    ),
    lambda x: np.where(x > 0, x, 0).sum().reshape(1),
)
spelt("collectives", alone, np.sin)
spelt("collectives-repeated", repeated_alone, np.cos)
spelt("checkpoint", tracer.checkpoint(tnp.sin), np.sin)
spelt("checkpoint-gradient", tracer.grad(tracer.checkpoint(lambda x: tnp.sin(x).sum())), np.cos)
