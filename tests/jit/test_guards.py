import functools
import types
import weakref

import numpy as np
import pytest

from tests.jit.counting import Counted, python_calls
from tracer import debug
from tracer.autodiff.api import grad
from tracer.jit.api import jit
from tracer.jit.program_cache import RetracingWarning
from tracer.transforms.vmap import vmap

factor = 2.0
T = 0


def scale(x):
    return factor * x


class Scaler:
    def __call__(self, x):
        return self.apply(x)

    def apply(self, x):
        return self.factor * x

    @property
    def factor(self):
        return factor


scaler, layers = Scaler(), [scale]
helpers = types.ModuleType("helpers")
helpers.scale = scale


@pytest.mark.parametrize(
    "function",
    [
        scale,
        lambda x: scale(x),
        lambda x: sum([factor * y for y in [x]]),
        lambda x, inner=scale: inner(x),
        lambda x: helpers.scale(x),
        lambda x: layers[0](x),
        lambda x: scaler.apply(x),
        lambda x: Scaler()(x),
        jit(scale),
        grad(scale),
        lambda x: vmap(scale)(x[None])[0],
        functools.partial(lambda inner, x: inner(x), scale),
        scaler,
        scaler.apply,
    ],
)
def test_a_rebound_global_is_seen(function, monkeypatch):
    f, x = jit(function), np.array(1.0)
    for value in (2.0, 2.0, 3.0, 3.0, 2.0):
        monkeypatch.setitem(globals(), "factor", value)
        assert f(x).item() == vmap(f)(x[None]).item() == value


def test_a_function_that_is_a_static_argument_is_guarded(monkeypatch):
    f = jit(lambda function, x: function(x), static_argnums=0)
    assert f(scale, 1.0).item() == 2
    monkeypatch.setitem(globals(), "factor", 5.0)
    assert f(scale, 1.0).item() == 5


def test_scalars_count_by_value_and_the_rest_by_identity():
    captured = 1.0
    counted = Counted(lambda x: x * captured)
    f = jit(counted)
    for captured, traces in [(1.0, 1), (float("1"), 1), (0.0, 2), (-0.0, 3), (1, 4), (1.0, 4)]:
        assert repr(f(1.0).item()) == repr(float(captured)) and counted.traces == traces
    for traces in (5, 6):
        captured = np.ones(2)
        assert f(1.0).tolist() == f(1.0).tolist() == [1, 1] and counted.traces == traces


def test_a_rebound_attribute_is_seen():
    settings = types.SimpleNamespace(inner=types.SimpleNamespace(rate=1.0))
    f = jit(lambda x: x * settings.inner.rate)
    f(1.0)
    assert python_calls(f, 1.0) == []
    settings.inner.rate = 4.0
    assert f(1.0).item() == 4


def test_what_a_method_reads_of_its_static_self_is_guarded():
    class Model:
        @jit(static_argnums=0)
        def apply(self, x):
            return self.rate * x

    model = Model()
    for model.rate in (1.0, 2.0):
        assert model.apply(1.0).item() == model.rate


def test_an_attribute_is_not_mistaken_for_a_global(monkeypatch):
    counted = Counted(lambda x: x.T)
    f = jit(counted)
    for value in range(3):
        monkeypatch.setitem(globals(), "T", value)
        f(np.ones(2))
    assert counted.traces == 1


def test_what_the_function_rebinds_itself_is_not_guarded():
    traces = 0

    @jit
    def f(x):
        nonlocal traces
        traces += 1
        return x

    for x in (1, 1.0) * 3:
        f(x)
    assert traces == 2


def test_a_deleted_variable_raises():
    captured = 1.0
    f = jit(lambda x: x * captured)  # noqa: F821
    f(1.0)
    del captured
    with pytest.raises(NameError):
        f(1.0)


def test_rebinding_again_and_again_warns_and_frees_the_old_values():
    weights = np.zeros(2)
    first = weakref.ref(weights)
    f = jit(lambda x: x + weights)
    with pytest.warns(RetracingWarning, match="`weights`, which it reads from outside"):
        for step in range(11):
            assert f(0.0).tolist() == [step, step]
            weights = weights + 1
    assert first() is None


def test_a_class_attribute_is_guarded_wherever_it_is_rebound():
    class Base:
        rate = 1.0

    class Config(Base):
        @classmethod
        def scaled(cls, x):
            return cls.rate * x

    config = Config()
    functions = [
        jit(lambda x: Config.rate * x),
        jit(lambda x: config.scaled(x)),
        jit(lambda x: config.rate * x),
    ]

    def results():
        return [function(1.0).item() for function in functions]

    assert results() == results() == [1, 1, 1]
    Base.rate = 2.0
    assert results() == [2, 2, 2]
    Config.rate = 3.0
    assert results() == [3, 3, 3]
    config.rate = 4.0
    assert results() == [3, 3, 4]
    del Config.rate, config.rate
    assert results() == [2, 2, 2]


def test_a_method_or_nested_class_that_is_replaced_is_guarded():
    class Model:
        class Options:
            shift = 0.0

        def activation(self, x):
            return x + self.Options.shift

    model = Model()
    function = jit(lambda x: model.activation(x))
    assert function(1.0) == 1
    Model.Options.shift = 2.0
    assert function(1.0) == 3
    Model.activation = lambda self, x: -x
    assert function(1.0) == -1


class Slotted:
    __slots__ = ("rate",)


def rate_of(settings):
    return settings.rate


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: {"rate": 1.0}, lambda c: lambda: c["rate"], lambda c: c.update(rate=3.0)),
        (dict, lambda c: lambda: c.get("rate", 1.0), lambda c: c.update(rate=3.0)),
        (lambda: [1.0], lambda c: lambda: sum(c), lambda c: c.append(2.0)),
        (lambda: [1.0], lambda c: lambda: c[-1], lambda c: c.__setitem__(0, 3.0)),
        (lambda: ({"a": [1.0]},), lambda c: lambda: c[0]["a"][0], lambda c: c[0].update(a=[3.0])),
        (
            lambda: {"a": 1.0, "b": 1.0},
            lambda c: lambda: c["a" if c else "b"],
            lambda c: c.update(a=3),
        ),
    ],
)
def test_a_list_or_dict_that_changes_is_seen(make, read, change):
    container = make()
    f = jit(read(container))
    assert f() == 1 and python_calls(f) == []
    change(container)
    assert f() == f() == 3


@pytest.mark.parametrize("kind", [types.SimpleNamespace, Slotted])
def test_an_object_that_is_passed_on_is_guarded(kind):
    settings = kind()
    settings.rate, layers = 1.0, [settings]
    functions = [
        jit(lambda: settings.rate),
        jit(lambda: rate_of(settings)),
        jit(lambda: sum(layer.rate for layer in layers)),
        jit(functools.partial(rate_of, settings)),
    ]
    for settings.rate in (1.0, 2.0):
        assert [(f(), python_calls(f)) for f in functions] == [(settings.rate, [])] * 4


def test_what_is_not_read_may_change():
    options, settings, log, last = {"rate": 2.0}, types.SimpleNamespace(rate=3.0), [], {}

    def record(x):
        log.append(x)
        last["x"] = x

    def function(x):
        debug.callback(record, x)
        return x * options["rate"] * rate_of(settings)

    counted = Counted(function)
    f = jit(counted)
    for step in range(3):
        options["step"] = settings.step = step
        assert f(step) == 6 * step
    assert counted.traces == 1 and log == [0, 1, 2]
