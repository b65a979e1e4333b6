"""However a function reaches a value, `jit` sees it change, and runs no Python until then."""

# A row of the table reads best on one line.
# ruff: noqa: E501

import cProfile
import gc
import pstats
import sys
import textwrap
import threading
import types
import weakref

import numpy as np
import pytest

from tests.jit.counting import Counted, python_calls
from tracer import EscapedTracerError, jit, nn, random
from tracer.jit.program_cache import RetracingWarning

PRELUDE = """
import argparse, collections, contextvars, dataclasses, functools, importlib, operator, os
import sys, threading, types, weakref
import numpy as np
import tracer
from tracer import jit, nn
Box = types.SimpleNamespace
class Plain:
    def __init__(self, w): self.w = w
w, box, plain = 1.0, Box(w=1.0), Plain(1.0)
"""
# Each row has the definitions, what `f(x)` multiplies `x` by, and what changes that from 1 to 2.
ROWS = {
    "indexed layer": (
        "class M:\n layers = [Plain(1.0), plain]\n def at(self, i): return self.layers[i].w\nm = M()",
        "m.at(1)",
        "plain.w = 2.0",
    ),
    "super": (
        "class A:\n def get(self): return self.w * w\nclass B(A):\n"
        " def get(self): return super().get()\nb = B(); b.w = 1.0",
        "b.get()",
        "b.w = 2.0",
    ),
    "global in super": (
        "class A:\n def get(self): return w\nclass B(A):\n def get(self): return super().get()",
        "B().get()",
        "w = 2.0",
    ),
    "call result": ("def config(): return box", "config().w", "box.w = 2.0"),
    "cached object": ("config = functools.cache(lambda: Box(w=1.0)); config()", "config().w", "config().w = 2.0"),
    "cached dict": ("config = functools.lru_cache(lambda: {'w': 1.0}); config()", "config()['w']", "config()['w'] = 2.0"),
    "property": ("class C:\n @property\n def inner(self): return box\nc = C()", "c.inner.w", "box.w = 2.0"),
    "cached property": (
        "class C:\n @functools.cached_property\n def inner(self): return Box(w=1.0)\nc = C()",
        "c.inner.w",
        "c.inner.w = 2.0",
    ),
    "getattr": ("", "getattr(box, 'w')", "box.w = 2.0"),
    "getattr by name": ("name = 'w'", "getattr(box, name)", "box.w = 2.0"),
    "computed name": ("box.w7 = 1.0", "getattr(box, f'w{len(str(x.dtype))}')", "box.w7 = 2.0"),
    "getattr of a result": ("def config(): return plain", "getattr(config(), 'W'.lower())", "plain.w = 2.0"),
    "default of getattr": ("", "getattr(plain, 'other', 1.0)", "plain.other = 2.0"),
    "hasattr": ("", "1.0 + hasattr(plain, 'other')", "Plain.other = None"),
    "vars": ("args = argparse.Namespace(rate=1.0)\ndef g(rate): return rate", "g(**vars(args))", "args.rate = 2.0"),
    "__dict__": ("", "sum(plain.__dict__.values())", "plain.w = 2.0"),
    "new __dict__": ("", "plain.w", "plain.__dict__ = {'w': 2.0}"),
    "asdict": (
        "D = dataclasses.make_dataclass('D', ['rate'], slots=True); D.__module__ = __name__; d = D(1.0)",
        "sum(dataclasses.asdict(d).values())",
        "d.rate = 2.0",
    ),
    "pytree": (
        "@tracer.tree.register_dataclass\n@dataclasses.dataclass\nclass D: rate: float\nd = D(1.0)",
        "tracer.tree.leaves(d)[0]",
        "d.rate = 2.0",
    ),
    "attrgetter": ("get = operator.attrgetter('w')", "get(box)", "box.w = 2.0"),
    "match": ("def g(b):\n match b:\n  case Plain(w=found): return found", "g(plain)", "plain.w = 2.0"),
    "__getattr__": (
        "class C:\n def __getattr__(self, name): return self.store[name]\nc = C(); c.store = {'a': 1.0}",
        "c.a",
        "c.store['a'] = 2.0",
    ),
    "operator": ("class C:\n def __getitem__(self, i): return self.w\nc = C(); c.w = 1.0", "c[0]", "c.w = 2.0"),
    "replaced operator": ("class C:\n def __neg__(self): return 1.0\nc = C()", "-c", "C.__neg__ = lambda c: 2.0"),
    "local import": ("def g():\n import scratch\n return scratch.w", "g()", "w = 2.0"),
    "local import of a name": ("def g():\n from scratch import w\n return w", "g()", "w = 2.0"),
    "import_module": ("", "importlib.import_module('scratch').w", "w = 2.0"),
    "globals": ("", "globals()['W'.lower()]", "w = 2.0"),
    "eval": ("", "eval('w')", "w = 2.0"),
    "hidden builtin": ("", "abs(1.0)", "abs = lambda x: 2.0"),
    "item of 257": ("items = [1.0] * 257", "items[0]", "items[0] = 2.0"),
    "any item of many": ("items = [0.0] * 9999 + [1.0]", "sum(items)", "items[5000] = 1.0"),
    "object in many": ("items = [Box(w=0.0) for _ in range(5000)] + [box]", "sum(y.w for y in items)", "box.w = 2.0"),
    "small index": ("d = [plain]", "d[0].w", "plain.w = 2.0"),
    "small key": ("d = {0: box}", "d[0].w", "box.w = 2.0"),
    "last item": ("d = [1.0]", "d[-1]", "d.append(2.0)"),
    "length": ("d = [5]", "len(d)", "d.append(5)"),
    "either dict": ("a, b = {'k': 1.0}, {'k': 5.0}", "(a if w else b)['k']", "a['k'] = 2.0"),
    "order of a dict": ("d = {1.0: 0, 2.0: 0}", "[*d][0]", "d[1.0] = d.pop(1.0)"),
    "OrderedDict": ("d = collections.OrderedDict({1.0: 0, 2.0: 0})", "[*d][0]", "d.move_to_end(1.0)"),
    "set": ("s = {'a'}", "1.0 + ('b' in s)", "s.add('b')"),
    "deque": ("q = collections.deque([1.0], 1)", "q[0]", "q.append(2.0)"),
    "ChainMap": ("d = {'w': 1.0}; c = collections.ChainMap({}, d)", "c['w']", "d['w'] = 2.0"),
    "mapping proxy": ("d = {'w': 1.0}; p = types.MappingProxyType(d)", "p['w']", "d['w'] = 2.0"),
    "bound get": ("d = {'w': 1.0}; get = d.get", "get('w')", "d['w'] = 2.0"),
    "sparse matrix": ("import scipy.sparse; a = scipy.sparse.csr_array([[1.0]])", "a.sum()", "a.data *= 2"),
    "masked array": ("a = np.ma.array([1.0, 1.0], mask=[0, 1])", "a.sum()", "a.mask[1] = False"),
    "bytearray": ("b = bytearray([1])", "b[0]", "b[0] = 2"),
    "self passed on": (
        "def loss(m, x): return m.w\nclass M(Plain):\n def run(self, x): return loss(self, x)\nm = M(1.0)",
        "m.run(x)",
        "m.w = 2.0",
    ),
    "closure": (
        "def make():\n v = 1.0\n def put(new):\n  nonlocal v\n  v = new\n"
        " return (lambda: (lambda: v)()), put\nget, put = make()",
        "get()",
        "put(2.0)",
    ),
    "closure in a registry": (
        "def make(v):\n return lambda node: ((v,), None)\nopener = make(1.0)\nclass N: pass\n"
        "tracer.tree.register_pytree_node(N, opener, None)",
        "tracer.tree.leaves(N())[0]",
        "opener.__closure__[0].cell_contents = 2.0",
    ),
    "generator": ("def g(): yield w", "sum(g())", "w = 2.0"),
    "raising": ("def g(): raise ValueError(w)\ndef h():\n try: g()\n except ValueError as e: return e.args[0]", "h()", "w = 2.0"),
    "singledispatch": ("g = functools.singledispatch(lambda a, b=box: b.w)", "g(0)", "box.w = 2.0"),
    "attribute of a function": ("def g(): pass\ng.rate = 1.0", "g.rate", "g.rate = 2.0"),
    "reloaded code": ("def g(): return 1.0", "g()", "g.__code__ = (lambda: 2.0).__code__"),
    "weak reference": ("r = weakref.ref(plain)", "r().w", "plain.w = 2.0"),
    "weak proxy": ("p = weakref.proxy(plain)", "p.w", "plain.w = 2.0"),
    "thread local": ("local = threading.local(); local.w = 1.0", "local.w", "local.w = 2.0"),
    "context variable": ("v = contextvars.ContextVar('v', default=1.0)", "v.get()", "v.set(2.0)"),
    "environment": ("", "float(os.getenv('TRACER_TEST_RATE', 1))", "os.environ['TRACER_TEST_RATE'] = '2'"),
    "captured layer": (
        "class L(nn.Layer):\n def __call__(self, x): return x * w\nmodel = nn.Sequential(L())",
        "model(1.0)",
        "w = 2.0",
    ),
    "jitted and traced before": ("g = jit(lambda: box.w); g()", "g()", "box.w = 2.0"),
    "custom rule": (
        "g = tracer.custom_jvp(lambda x: x)\ng.defjvp(lambda p, t: (p[0], box.w * t[0]))",
        "tracer.grad(g)(x)",
        "box.w = 2.0",
    ),
    "backward rule": (
        "g = tracer.custom_vjp(lambda x: x)\ng.defvjp(lambda x: (x, None), lambda _, c: (w * c,))",
        "tracer.grad(g)(x)",
        "w = 2.0",
    ),
    "body of a loop": ("", "tracer.lax.fori_loop(0, 1, lambda i, c: c * plain.w, 1.0)", "plain.w = 2.0"),
}  # fmt: skip


@pytest.fixture
def script(monkeypatch):
    """Runs source in a module of its own, and gives that module."""
    module = sys.modules["scratch"] = types.ModuleType("scratch")
    monkeypatch.setenv("TRACER_TEST_RATE", "1")

    def run(source):
        exec(textwrap.dedent(source), vars(module))
        return module

    run(PRELUDE)
    yield run
    del sys.modules["scratch"]


@pytest.mark.parametrize("row", ROWS)
def test_a_change_is_seen(row, script):
    definitions, factor, change = ROWS[row]
    f = jit(script(f"{definitions}\ndef f(x): return x * ({factor})").f)
    assert f(3.0) == f(3.0) == 3 and python_calls(f, 3.0) == []
    script(change)
    assert f(3.0) == f(3.0) == 6


def test_what_a_layer_that_is_an_argument_reads_is_guarded(script):
    module = script("""
        class Scaled(nn.Layer):
            def __init__(self, settings): self.settings = settings
            def __call__(self, x): return x * w * self.settings.w
        model = nn.Sequential(Scaled(plain), lambda x: x * box.w)
    """)
    f = jit(lambda model, x: model(x))
    for change, expected in [("", 1), ("w = 2.0", 2), ("plain.w = 3.0", 6), ("box.w = 5.0", 30)]:
        script(change)
        assert f(module.model, 1.0) == expected


@pytest.mark.parametrize(
    ("definitions", "factor", "change"),
    [
        ("", "x.sum()", "sum = object()"),
        ("", "{'w': x}['w'] * box.w", "w = object()"),
        ("", "getattr(plain, 'w', None)", "plain.step += 1"),
        ("name = 'tanh'", "getattr(np, name)(plain.w)", "plain.step += 1"),
        ("a = np.ones(3)", "len(a) * a.shape[0]", "a += 1"),
        ("d = [0, 0]", "len(d)", "d[0] += 1"),
        ("d = {'a': {'w': 1.0, 'step': 0}}", "d['a']['w']", "d['a']['step'] += 1"),
        ("log = []", "log.append(0) or 1", "log.clear()"),
        ("name = 'w'", "getattr(plain, name.lower()) * len('scratch')", "w += 1"),
        ("def unused(): return w", "1.0 if unused else 0.0", "w += 1"),
    ],
)
def test_a_change_to_what_is_not_read_costs_nothing(definitions, factor, change, script):
    f = jit(script(f"plain.step = 0\n{definitions}\ndef f(x): return x * ({factor})").f)
    f(1.0)
    script(change)
    assert python_calls(f, 1.0) == []


def test_objects_that_the_trace_makes_get_no_guards():
    def helper(options, layers):
        return options["rate"] * sum(layer.rate for layer in layers)

    f = jit(lambda x, g=helper: g({"rate": x}, [types.SimpleNamespace(rate=np.ones(2))]))
    f(1.0)
    (program,) = f._caller.cache.programs
    assert not [guard for guard in program.guards if guard.is_item or "rate" in guard.spelling]


def test_a_guard_too_many_compiles_nothing(script):
    f = jit(script("def f(x): return x * np.arange(5000) * (w > 0)").f)
    f(1.0)
    script("w = 2.0")
    f(1.0)
    first, second = f._caller.cache.programs
    assert first.staged.graph is second.staged.graph


def test_a_function_that_changes_what_it_reads_runs_as_it_does_without_jit(script):
    module = script("""
        def counting(x):
            plain.w += 1
            return x * plain.w
        numbers = iter(range(100))
        def advancing(x): return x * next(numbers)
    """)
    for function, first in (module.counting, 2), (module.advancing, 0):
        f = jit(function)
        with pytest.warns(RetracingWarning):
            assert [f(1.0).item() for _ in range(11)] == list(range(first, first + 11))


def test_a_key_that_is_kept_in_an_attribute_is_not_used_for_ever():
    state = types.SimpleNamespace(key=random.key(0))

    @jit
    def sample():
        state.key, key = random.split(state.key)
        return random.normal(key)

    sample()
    with pytest.raises(EscapedTracerError):
        sample()


def test_what_a_function_stores_for_itself_costs_no_endless_traces(script):
    module = script("""
        def forward(x):
            box.hidden = x * 2
            box.widths = [x.size]
            return box.hidden * box.widths[0]
    """)
    functions = [jit(module.forward), jit(lambda x: -module.forward(x))]
    calls = [(f, np.ones(size)) for f in functions for size in (1, 2)]
    for _ in range(4):
        assert [f(x).sum() for f, x in calls] == [2, 8, -2, -8]
    assert [python_calls(f, x) for f, x in calls] == [[]] * 4


def test_a_profiler_and_a_debugger_keep_working(script):
    module, profile, lines = script("def f(x): return x * w"), cProfile.Profile(), []

    def debugger(frame, event, _):
        if frame.f_code is module.f.__code__:
            lines.append(event)
            return debugger

    f, earlier = jit(module.f), sys.gettrace()
    for module.w, hook in enumerate([None, None, debugger, debugger]):
        sys.settrace(hook)
        try:
            assert profile.runcall(f, 1.0) == module.w
            assert sys.gettrace() is hook
        finally:
            sys.settrace(earlier)
    counts = {name: row[0] for (_, _, name), row in pstats.Stats(profile).stats.items()}
    assert counts["f"] == 4 and lines.count("line") == 2


def test_threads_that_trace_together_each_get_their_guards():
    barrier, results = threading.Barrier(2), []

    def work(waits_again):
        state = types.SimpleNamespace(rate=1.0)
        late = lambda: state.rate  # noqa: E731

        def f(x, waits=iter([barrier.wait, done.wait if waits_again else int])):  # noqa: B008
            for wait in waits:
                wait()
            return x * late()

        f = jit(f)
        f(1.0), f(1.0)
        done.set()
        state.rate = 2.0
        results.append(f(1.0).item())

    done = threading.Event()
    threads = [threading.Thread(target=work, args=[flag]) for flag in (False, True)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert results == [2, 2]


class Owner:
    def __init__(self, make):
        self.rate, self.loss = 2.0, make(self)

    def method(self, x):
        return self.rate * x


@pytest.mark.parametrize(
    "make",
    [
        lambda self: jit(self.method),
        lambda self: jit(lambda x: self.method(x)),
        lambda self: [jit(self.method), jit(self.method, donate_argnums=0)][0],
        lambda self: lambda x: jit(self.method)(x),
    ],
)
def test_an_object_is_freed_with_its_jitted_function(make):
    owner = Owner(make)
    assert owner.loss(1.0) == jit(owner.method)(1.0) == 2
    watcher = weakref.ref(owner)
    del owner
    gc.collect()
    assert watcher() is None


def test_an_object_that_holds_its_jitted_method_shares_its_programs():
    counted = Counted(lambda x: x)

    class Model:
        def __init__(self):
            self.loss = jit(self.method)

        def method(self, x):
            return counted(x)

    model = Model()
    model.loss(1.0)
    gc.collect()
    assert jit(model.method)(1.0) == 1 and counted.traces == 1


def test_a_passed_model_of_our_layers_has_no_guards_of_its_own():
    f = jit(lambda model, x: model(x))
    f(nn.Sequential(nn.Dense(2, 2, key=random.key(0)), nn.relu), np.ones(2))
    (program,) = f._caller.cache.programs
    plain = jit(lambda x: x)
    plain(1.0)
    assert len(program.guards) == len(plain._caller.cache.programs[0].guards)


def test_what_the_garbage_collector_runs_is_no_part_of_the_function(script):
    module, threshold = script("def note(*_):\n global w\n w = w * 1.5 % 7"), gc.get_threshold()
    counted = Counted(lambda x: x + 1)
    gc.callbacks.append(module.note)
    gc.set_threshold(20)
    try:
        assert [jit(counted)(1.0) for _ in range(3)] == [2] * 3 and counted.traces == 1
    finally:
        gc.callbacks.remove(module.note)
        gc.set_threshold(*threshold)
