import collections
import copy
import dataclasses
import gc
import inspect
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracer.numpy as tnp
from tests.jit.counting import Counted, python_calls
from tests.processes import run_python
from tracer.autodiff.api import grad
from tracer.core import tree
from tracer.core.errors import ConcretizationError, DonatedError, EscapedTracerError
from tracer.jit import program_cache as programs
from tracer.jit.api import jit
from tracer.jit.program_cache import RetracingWarning
from tracer.transforms.vmap import vmap

Pair = collections.namedtuple("Pair", "first second")


@tree.register_dataclass
@dataclasses.dataclass
class Scaled:
    values: object
    factor: object = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Settings:
    factor: float


@jit(static_argnames="power")
def raised(x, power=2):
    """Raise to a power."""
    return x**power


def doubled(x):
    return 2 * x


def test_pytrees_and_keywords_give_the_same_on_a_miss_and_on_a_hit():
    @jit
    def f(layers, *, self):
        return {"sum": layers[0].values * layers[0].factor + self, "rest": Pair(None, [layers[1]])}

    for _ in range(2):
        result = f([Scaled(np.arange(2.0), 3), 5], self=np.float32(1))
        assert tree.map(lambda x: x.tolist(), result) == {"sum": [1, 4], "rest": Pair(None, [5])}
        assert result["rest"].second[0].weak and not result["sum"].weak


@pytest.mark.parametrize(
    "arguments",
    [
        (np.ones(3), 1),
        (tnp.ones(3), 2.5),
        (np.ones((2, 3)).T, "mode"),
        (0.5, (1000, ("a", None))),
        ({"w": [3, True], "b": Pair(np.float32(1), None)}, Settings(0.0)),
    ],
)
def test_a_repeated_call_runs_no_python(arguments):
    f = jit(lambda x, option: x, static_argnums=1)
    f(np.ones(7), 0)
    f(*arguments)
    assert python_calls(f, *arguments) == python_calls(f, np.ones(7), 0) == []


def test_a_changing_float_is_one_program_and_stays_weak():
    counted = Counted(lambda x, rate: x * rate)
    f, x = jit(counted), np.ones(2, np.float32)
    for rate in (0.5, 0.25, np.float64(2), tnp.asarray(1.0).with_weak(True)):
        assert f(x, rate).dtype == np.float32
        assert f(x, rate).tolist() == [float(rate)] * 2
    assert counted.traces == 1


class Subclass(np.ndarray):
    pass


def test_odd_inputs_give_right_results_without_another_trace():
    counted = Counted(doubled)
    f, x = jit(counted), np.arange(6.0).reshape(2, 3)
    locked = x.copy()
    locked.flags.writeable = False
    unaligned = np.frombuffer(b"." + x.tobytes(), offset=1).reshape(2, 3)
    odd = [x.astype(">f8"), x.view(Subclass), x[::-1], np.asfortranarray(x), locked, unaligned]
    for given in [*odd, x, *odd]:
        assert f(given).tolist() == (2 * given).tolist()
    assert counted.traces == 1


def test_empty_arrays_huge_integers_and_no_arguments():
    for _ in range(2):
        assert jit(doubled)(np.ones((0, 3))).shape == (0, 3)
        assert jit(tnp.positive)(2**64 - 1).item() == 2**64 - 1
        assert jit(tnp.positive)(5).item() == 5
        assert jit(lambda: None)() is None


def test_static_values_that_are_equal_but_distinct_are_separate_programs():
    counted = Counted(lambda x, n: x + len(repr(n)))
    f = jit(counted, static_argnums=1)
    values = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,), Settings(1), Settings(1.0)]
    for value in values * 2:
        assert f(0, value).item() == len(repr(value))
    assert counted.traces == len(values)


@pytest.mark.parametrize(
    "options", [{"static_argnums": 1}, {"static_argnums": [-1]}, {"static_argnames": "size"}]
)
def test_a_static_argument_may_come_by_position_by_keyword_or_by_default(options):
    f = jit(lambda x, size=1: x * tnp.ones(size), **options)
    assert [f(1.0).size, f(1.0, 2).size, f(1.0, size=3).size, f(size=4, x=1.0).size] == [1, 2, 3, 4]


def test_wrapping_anew_does_not_trace_again():
    class Model:
        def apply(self, x):
            return counted(x)

    counted, model = Counted(doubled), Model()
    for _ in range(3):
        assert jit(counted)(1.0).item() == jit(model.apply)(1.0).item() == 2
    assert counted.traces == 2


def test_it_looks_binds_and_pickles_like_its_function():
    class Model:
        factor = 3

        @jit(static_argnums=0)
        def apply(self, x):
            return self.factor * x

    assert (raised.__name__, raised.__doc__) == ("raised", "Raise to a power.")
    assert list(inspect.signature(raised).parameters) == ["x", "power"]
    assert Model().apply(2).item() == Model.apply(Model(), 2).item() == 6
    assert pickle.loads(pickle.dumps(raised)) is copy.deepcopy(raised) is raised
    assert pickle.loads(pickle.dumps(jit(doubled)))(4).item() == 8


def test_a_function_is_freed_with_what_it_captured():
    def make(data):
        return jit(lambda x: x + data)

    data = np.ones(3)
    watcher, f = weakref.ref(data), make(data)
    f(1.0)
    del f, data
    gc.collect()
    assert watcher() is None


def test_the_programs_of_a_function_are_bounded(monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 2)
    counted = Counted(doubled)
    f = jit(counted)
    for size in (1, 2, 3, 2, 3, 1):
        assert f(np.ones(size)).size == size
    assert counted.traces == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda n: ({"w": np.ones(n)}, 0), r"shape or dtype of `x\['w'\]`"),
        (lambda n: (1.0, n), "value of the static argument `option`"),
        (lambda n: ([1.0] * n, 0), "structure of the argument `x`"),
    ],
)
def test_repeated_retracing_warns_once_with_the_cause(arguments, cause):
    f = jit(lambda x, option: x, static_argnums=1)
    with pytest.warns(RetracingWarning, match=cause) as caught:
        for n in range(13):
            f(*arguments(n))
    assert [warning.filename for warning in caught] == [__file__]


def test_under_other_transforms_it_is_staged_once():
    counted = Counted(lambda x: x * x)
    f = jit(counted)
    for _ in range(2):
        assert f(3.0).item() == 9
        assert grad(f)(3.0).item() == jit(grad(f))(3.0).item() == 6
    assert counted.traces == 1
    assert vmap(f)(np.arange(3.0)).tolist() == [0, 1, 4]


def test_a_captured_tracer_is_an_operand():
    box = []
    inner = jit(lambda y: y * box[-1])

    def outer(x):
        box.append(x * x)
        return inner(2.0)

    assert [grad(outer)(x).item() for x in (1.0, 3.0)] == [4, 12]


def test_results_alias_neither_arguments_nor_each_other():
    f, eat = jit(lambda x, y: (x, x, y)), jit(doubled, donate_argnums=0)
    for _ in range(2):
        x = np.ones(3)
        results = f(x, x)
        x[:] = 5
        eat(results[0])
        assert results[1].tolist() == results[2].tolist() == [1, 1, 1]


@pytest.mark.parametrize("copied", [tnp.array, tnp.copy, lambda x: tnp.asarray(x, copy=True)])
def test_donating_a_copy_leaves_the_original(copied):
    x = tnp.arange(3.0)
    jit(doubled, donate_argnums=0)(copied(x))
    assert x.tolist() == [0, 1, 2]


@pytest.mark.parametrize("options", [{"donate_argnums": 0}, {"donate_argnames": "state"}])
def test_donation_invalidates_handles_and_reuses_their_memory(options):
    step = jit(lambda state, x: [state[0] + x], **options)
    given, x = np.zeros(1000), tnp.ones(1000)
    state = step([given], x)
    place = np.asarray(state[0]).ctypes.data
    for by_keyword in (False, True) * 2:
        old, state = state, step(state=state, x=x) if by_keyword else step(state, x)
        with pytest.raises(DonatedError):
            step(old, x)
    assert np.asarray(state[0]).ctypes.data == place
    assert (state[0].tolist(), x.tolist(), given.tolist()) == ([5] * 1000, [1] * 1000, [0] * 1000)


@pytest.mark.parametrize("view", [np.asarray, lambda x: x[:], lambda x: x.reshape(2, 2)])
def test_donation_changes_no_value_that_a_user_holds(view):
    f = jit(lambda x, y: x + y[::-1], donate_argnums=0)
    for _ in range(2):
        x = f(np.arange(4.0), np.zeros(4))
        held = view(x)
        if held is not x:
            f(x, np.ones(4))
            assert np.ravel(held).tolist() == [0, 1, 2, 3]
        x = f(np.arange(4.0), np.zeros(4))
        assert f(x, x).tolist() == [3, 3, 3, 3]


def branching(x, option=None):
    return x if option != "branch" or x > 0 else -x


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1.0, [1]), TypeError, "static argument `option` of `branching` must be hashable"),
        ((1.0, (np.ones(2),)), TypeError, "must be hashable"),
        ((1.0, tnp.ones(2)), TypeError, "must be hashable"),
        (({"name": "text"},), TypeError, r"argument `x\['name'\]`.*str"),
        ((np.ones(2, np.float16),), TypeError, "argument `x`.*float16"),
        ((np.ma.ones(2),), TypeError, "masked"),
        ((2**70,), OverflowError, "argument `x`"),
        ((1.0, "branch"), ConcretizationError, "argument `x`"),
        ((), TypeError, "missing 1 required"),
    ],
)
def test_bad_input_is_named_and_the_next_call_works(arguments, error, message):
    f = jit(branching, static_argnums=1)
    for _ in range(2):
        with pytest.raises(error, match=message):
            f(*arguments)
        assert f(2.0).item() == f(2.0, 1).item() == f(2).item() == 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"static_argnums": 2}, ValueError, "2 positional arguments"),
        ({"static_argnums": "x"}, TypeError, "must be an int"),
        ({"donate_argnames": 0}, TypeError, "must be a string"),
        ({"static_argnames": "y"}, ValueError, r"\['x', 'option'\], got \['y'\]"),
        ({"static_argnums": 0, "donate_argnames": "x"}, ValueError, "both"),
        ({"device": "cpu"}, TypeError, "device"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        jit(branching, **options)


def test_an_escaped_tracer_is_refused():
    escaped = []
    jit(lambda x: escaped.append(x + 1))(1.0)
    for call in (lambda: jit(doubled)(escaped[0]), jit(lambda: escaped[0] * 2)):
        with pytest.raises(EscapedTracerError, match=r"test_api\.py"):
            call()


def test_threads_trace_and_call_at_once():
    f = jit(lambda x, shift: tnp.tanh(x * 0).sum() + (x + shift).sum())

    def work(shift):
        size = 100_000 + shift % 3
        return all(f(np.ones(size), shift).item() == size * (1 + shift) for _ in range(20))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as executor:
            assert all(executor.map(work, range(12)))
    finally:
        sys.setswitchinterval(interval)


def test_a_forked_child_calls_and_compiles():
    script = """
import os, sys
import numpy as np
import tracer.numpy as tnp
from tracer import jit

f, x = jit(lambda x: tnp.exp(x).sum()), np.zeros(2**20)
assert "llvmlite" not in sys.modules
assert f(x).item() == 2**20
if os.fork() == 0:
    os._exit(int(f(x).item() != 2**20 or f(x[1:]).item() != 2**20 - 1))
assert os.wait()[1] == 0 and f(x).item() == 2**20
"""
    run_python(script, TRACER_NUM_THREADS="2")
