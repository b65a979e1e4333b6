"""Offloading: put a call of one of our programs in place of each run of equations that suits it.

    a = sin x; b = scan a; c = ffi_call b    becomes    b = tracer_call x; c = ffi_call b

This happens as JAX lowers a jaxpr for XLA, which is after all of its transforms. So the call needs
no rule but the one that lowers it.
"""

import functools
import itertools
import logging
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import effects
from jax._src.core import abstract_token
from jax._src.interpreters import mlir
from jax.extend import core

from tracer.core import devices
from tracer.core.array import Array
from tracer.core.process import once
from tracer.core.tracing import build_graph, resumed
from tracer.jax.translation import UnsupportedError, run, type_of

SCOPES = {False: "tracer.jax", True: "tracer.jax.strict"}
"""`jit` names its equations so, since a name stays with them through JAX's transforms."""
_FEWEST_EQUATIONS = 64
"""A run with fewer and no loop stays with XLA: it would gain less than compiling it twice costs."""
_LOOPS = ("scan", "while")
_HOLDERS = (*_LOOPS, "cond", "jit")
_TARGET = "tracer_call"

log = logging.getLogger("tracer.jax")


@dataclass(frozen=True)
class Settings:
    is_enabled: bool = False
    is_strict: bool = False


settings = Settings()


@once
def install() -> None:
    """Have JAX pass each jaxpr through `offloaded` before it lowers that for one CPU."""
    lower = mlir.lower_jaxpr_to_module

    @functools.wraps(lower)
    def lower_offloaded(name: str, closed: Any, **options: Any) -> Any:
        is_local = not options["lowering_parameters"].for_export
        is_alone = getattr(options["axis_context"], "num_devices", None) == 1
        if is_local and is_alone and tuple(options["platforms"]) == ("cpu",):
            given_up = itertools.compress(closed.jaxpr.invars[::-1], options["donated_args"][::-1])
            with resumed(None):
                closed = offloaded(name, closed, settings, set(given_up))
        return lower(name, closed, **options)

    mlir.lower_jaxpr_to_module = lower_offloaded


def offloaded(name: str, closed: Any, how: Settings, donated: Collection[Any] = ()) -> Any:
    """Return a closed jaxpr that gives the same, with calls of our programs in it."""
    jaxpr = closed.jaxpr
    eqns: list[Any] = []
    scopes = {x.name for eqn in jaxpr.eqns for x in eqn.source_info.name_stack.stack}
    if is_asked := not scopes.isdisjoint(SCOPES.values()):
        how = Settings(True, how.is_strict or SCOPES[True] in scopes)
    last_uses = {var: n for n, eqn in enumerate(jaxpr.eqns) for var in _variables(eqn.invars)}
    last_uses |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))

    def is_live(place: int, var: Any) -> bool:
        return last_uses.get(var, 0) >= place

    def within(eqn: Any) -> Any:
        def inner(x: Any) -> Any:
            if type(x) is tuple:
                return tuple(map(inner, x))
            return offloaded(name, x, how) if type(x) is core.ClosedJaxpr else x

        if eqn.primitive.name not in _HOLDERS:
            return eqn
        params = {key: inner(value) for key, value in eqn.params.items()}
        return eqn if params == eqn.params else eqn.replace(params=params)

    runs = [range(len(jaxpr.eqns))]
    while runs:
        span = runs.pop()
        part = jaxpr.eqns[span.start : span.stop]
        if not (part and how.is_enabled and (is_asked or _is_worth_it(part))):
            eqns += map(within, part)
            continue
        try:
            eqns.append(_as_call(part, functools.partial(is_live, span.stop), donated))
            log.debug(
                "tracer compiled %d equations of %s, with %d loops.", len(part), name, _loops(part)
            )
        except UnsupportedError as error:
            if how.is_strict:
                raise
            if len(part) > 1:  # The equation at fault gets a run of its own.
                place = span.start + error.position
                runs += [
                    range(place + 1, span.stop),
                    range(place, place + 1),
                    range(span.start, place),
                ]
                continue
            log.info("XLA keeps a `%s` of %s, since %s.", part[0].primitive, name, error)
            eqns.append(within(part[0]))
    is_same = len(eqns) == len(jaxpr.eqns) and all(map(operator.is_, eqns, jaxpr.eqns))
    return closed if is_same else closed.replace(jaxpr=jaxpr.replace(eqns=eqns))


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if type(atom) is not core.Literal]


def _all_equations(eqns: Sequence[Any]) -> Iterator[Any]:
    for eqn in eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _all_equations(inner.eqns)


def _loops(eqns: Sequence[Any]) -> int:
    return sum(eqn.primitive.name in _LOOPS for eqn in _all_equations(eqns))


def _is_worth_it(eqns: Sequence[Any]) -> bool:
    numbered = enumerate(_all_equations(eqns), 1)
    return any(n >= _FEWEST_EQUATIONS or eqn.primitive.name in _LOOPS for n, eqn in numbered)


def _as_call(eqns: Sequence[Any], is_live: Callable[[Any], bool], donated: Collection[Any]) -> Any:
    """Compile the equations, and return one that calls their program."""
    made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
    users: dict[Any, int] = {}
    for position, eqn in enumerate(eqns):
        for var in _variables(eqn.invars):
            if var not in made:
                users.setdefault(var, position)
    inputs, outputs, types = list(users), list(filter(is_live, made)), []
    for var, position in users.items():
        try:
            types.append(type_of(var.aval))
        except UnsupportedError as error:
            raise UnsupportedError(str(error), position) from None

    def from_jax(*operands: Array) -> list[Array]:
        return run(eqns, dict(zip(inputs, operands, strict=True)), outputs)

    given_up = [n for n, var in enumerate(inputs) if var in donated and not is_live(var)]
    backend = devices.backend("cpu")
    with np.errstate(all="ignore"):
        executable = backend.compile_graph(build_graph(from_jax, types), given_up)
    all_effects = frozenset().union(*[eqn.effects for eqn in eqns])
    params = {"ticket": backend.xla_ticket(executable), "results": tuple(x.aval for x in outputs)}
    params["all_effects"] = all_effects
    return core.new_jaxpr_eqn(inputs, outputs, _call_p, params, all_effects, eqns[0].source_info)


def _lower_call(ctx: Any, *operands: Any, ticket: Any, **params: Any) -> Any:
    """Emit the custom call. The tokens of ordered effects follow its operands and its results."""
    _register()
    ctx.module_context.add_keepalive(ticket)
    ordered = list(effects.ordered_effects.filter_in(params["all_effects"]))
    tokens = [abstract_token] * len(ordered)
    wider = ctx.replace(avals_in=[*ctx.avals_in, *tokens], avals_out=[*ctx.avals_out, *tokens])
    rule = jax.ffi.ffi_lowering(
        _TARGET,
        has_side_effect=bool(params["all_effects"]),
        operand_output_aliases={given: result for result, given in ticket.reusable.items()},
    )
    results = rule(
        wider, *operands, *map(ctx.tokens_in.get, ordered), ticket=np.int64(ticket.number)
    )
    count = len(ctx.avals_out)
    after = mlir.TokenSet(dict(zip(ordered, list(results)[count:], strict=True)))
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(after))
    return list(results)[:count]


@once
def _register() -> None:
    handler, type_id, type_info = map(jax.ffi.pycapsule, devices.backend("cpu").xla_handler())
    jax.ffi.register_ffi_type(_TARGET, {"type_id": type_id, "type_info": type_info}, "cpu")
    jax.ffi.register_ffi_target(_TARGET, {"instantiate": handler, "execute": handler}, "cpu")


_call_p = core.Primitive(_TARGET)
_call_p.multiple_results = True
_call_p.def_effectful_abstract_eval(lambda *_, results, all_effects, ticket: (results, all_effects))
mlir.register_lowering(_call_p, _lower_call, cacheable=False)
