"""Layers as pytrees: their structure, printing, copies, and what transforms make of them."""

import collections
import copy
import dataclasses
import functools
import inspect
import pickle
import re

import numpy as np
import pytest

import tracer
from tests.checks import assert_close, assert_same
from tracer import nn, random, tree
from tracer.core.errors import ShapeError
from tracer.core.tree import leaf_paths

KEY = random.key(0)
X = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)


class Block(nn.Layer):
    def __init__(self, key):
        self.steps = [nn.Dense(3, 3, key=key), nn.relu]
        self.gains = {"skip": np.ones(3, np.float32)}
        self.sizes = [3, 3]

    def __call__(self, x):
        return x * self.gains["skip"] + self.steps[1](self.steps[0](x))


def network(key=KEY):
    return nn.Sequential(Block(key), np.tanh, nn.BatchNorm(3), nn.Dense(3, 1, key=key, bias=False))


def test_paths_name_attributes():
    assert leaf_paths(tree.structure(network()[:3])) == [
        ".layers[0].steps[0].weight",
        ".layers[0].steps[0].bias",
        ".layers[0].gains['skip']",
        ".layers[2].scale",
        ".layers[2].bias",
        ".layers[2].mean.value",
        ".layers[2].variance.value",
    ]


def test_printing():
    model = nn.Sequential(Block(KEY), nn.Dropout(0.25))
    expected = """\
Sequential(  # 15 parameters
  Block(  # 15 parameters
    steps=[
      Dense(weight=f32[3,3], bias=f32[3]),  # 12 parameters
      relu,
    ],
    gains={'skip': f32[3]},
    sizes=[3, 3],
  ),
  Dropout(rate=0.25),
)"""
    shown = [repr(model), repr(tracer.grad(lambda model: model(X).sum())(model))]
    shown.append(repr(tracer.eval_shape(lambda model: shown.append(repr(model)) or model, model)))
    assert shown == [expected] * 4
    assert "Dense(weight=None, bias=None)," in repr(tree.map(lambda _: None, model))
    assert repr(nn.MaxPool([2])) == "MaxPool(window=(2,), stride=(2,), padding='VALID')"
    assert nn.BatchNorm(3).parameter_count == 6


def test_models_built_alike_share_a_program():
    traces = []
    apply = tracer.jit(lambda model: traces.append(1) or model(X))

    def build(seed):
        slope = functools.partial(nn.leaky_relu, negative_slope=0.5)
        dense = nn.Dense(3, 3, key=random.key(seed), init=nn.initializers.uniform(seed))
        return nn.Sequential(dense, lambda x: 2 * x, slope)

    for model in build(1), build(2), copy.deepcopy(build(3)):
        assert_close(apply(model), model(X), 1e-6)
    assert len(traces) == 1


def test_other_settings_make_another_structure():
    scaled = [nn.Lambda(lambda x, n=n: n * x) for n in (1, 2)]
    closed = [nn.Lambda((lambda k: lambda x: k * x)(n)) for n in (1, 2)]
    layers = [*scaled, *closed, nn.Dropout(0.1), nn.Dropout(0.2)]
    assert len(set(map(tree.structure, layers))) == len(layers)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies(clone):
    model = network()
    assert tree.structure(clone(model)) == tree.structure(model)
    assert_same(clone(model)(X), model(X))


def test_an_ensemble():
    keys = random.split(KEY, 2)
    ensemble = tracer.vmap(network)(keys)
    expected = np.stack([network(key)(X) for key in keys])
    assert_close(tracer.vmap(lambda model: model(X))(ensemble), expected, 1e-6)
    with pytest.raises(ShapeError, match="stack of layers"):
        ensemble(X)


def test_in_axes_may_be_a_layer():
    dense = nn.Dense(3, 3, key=KEY)
    axes = tree.map(lambda _: None, dense).replace(bias=0)
    results = tracer.vmap(lambda layer: layer(X), (axes,))(dense.replace(bias=X))
    assert_close(results, dense(X) + X[:, None], 1e-6)


def test_changes_make_copies():
    model, ones = network(), np.ones(3, np.float32)
    with pytest.raises(AttributeError, match=r"replace\(layers="):
        model.layers = ()
    with pytest.raises(AttributeError, match="It has weight, bias"):
        model[3].replace(weights=ones)
    changed = model.replace_at(".layers[0].gains['skip']", 2 * ones)
    changed = changed.replace_at("layers[2].mean", ones).replace_at(".layers[2].mean.value", -ones)
    assert tree.structure(changed) == tree.structure(model)
    assert_same((changed[0].gains, changed[2].mean, model[0].gains), (2 * ones, -ones, ones))
    assert model.replace_at("layers[1]", nn.relu)[1](-1.0) == 0


def test_the_paths_of_errors_and_checkpoints_reach_every_leaf(tmp_path):
    class Nested(nn.Layer):
        def __init__(self):
            pair = collections.namedtuple("Pair", "first second")
            self.parts = [pair(nn.BatchNorm(1), np.ones(1))]
            self.named = {"a.b]": np.ones(1), "it's": np.ones(1), "plain": np.ones(1)}

    model, sevens = Nested(), np.full(1, 7.0)
    tracer.save(tmp_path / "model", model)
    for paths in leaf_paths(tree.structure(model)), tracer.load(tmp_path / "model"):
        changed = model
        for path in paths:
            changed = changed.replace_at(path, sevens)
        assert_same(changed, tree.map(lambda _: sevens, model))
    for path in "part.0", "parts[-1].third", "parts.0.first.mean.other", "[0].bias":
        with pytest.raises(AttributeError, match="to replace"):
            model.replace_at(path, sevens)


def test_a_model_with_no_layers_prints():
    assert repr(network()[9:]) == "Sequential()"


def test_what_a_layer_was_built_from_cannot_change_it():
    @dataclasses.dataclass
    class Shift(nn.Layer):
        offset: np.ndarray
        sizes: list

    offset, sizes = np.zeros(2), [2]
    layer = Shift(offset, sizes)
    offset[0], sizes[0] = 1, 3
    assert (layer.offset[0], layer.sizes) == (0, [2])
    assert list(inspect.signature(Shift).parameters) == ["offset", "sizes"]
    with pytest.raises(TypeError, match="`offset` of Shift holds 'a' among arrays"):
        Shift([offset, "a"], sizes)
    with pytest.raises(TypeError, match="`sizes` of Shift is static, so it must be hashable"):
        Shift(offset, bytearray())


def test_a_function_cannot_hide_a_layer_from_training():
    dense = nn.Dense(3, 3, key=KEY)

    class Bound(nn.Layer):
        def __init__(self):
            self.forward = self.__call__

    for hiding in lambda x: x + dense(x), tracer.jit(dense), functools.partial(dense):
        with pytest.raises(TypeError, match="never be trained"):
            nn.Sequential(hiding)
    with pytest.raises(TypeError, match="never be trained"):
        Bound()
    frozen = nn.Sequential(dense.infer, lambda x: dense.infer(x))
    assert frozen.parameter_count == 0
    assert_same(frozen(X), dense(dense(X)))


class Holder(nn.Layer):
    def __init__(self, **attributes):
        vars(self).update(attributes)


NAMES = [f"block{n}" for n in range(11)]


@pytest.mark.parametrize("kind", [dict, functools.partial(collections.defaultdict, list)])
@pytest.mark.parametrize(
    "rebuilt",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        tracer.jit(lambda model: model),
        lambda model: model.replace_at("parts.0.block3", np.array(3.0)),
        lambda model: model.replace(parts=tree.map(abs, model.parts)),
    ],
)
def test_a_dict_of_children_keeps_the_order_written(rebuilt, kind):
    model = Holder(parts=[kind({name: np.array(float(n)) for n, name in enumerate(NAMES)})])
    assert list(rebuilt(model).parts[0].items()) == list(zip(NAMES, range(11), strict=True))


def test_the_order_of_children_decides_the_program_and_their_keys_pair_them():
    plain = {"b": np.array(2.0), "a": np.array(1.0)}
    models = Holder(parts=plain), Holder(parts=dict(sorted(plain.items())))
    listed = tracer.jit(lambda model: list(model.parts.values()))
    assert [listed(model) for model in models * 2] == [[2, 1], [1, 2]] * 2
    assert list(tree.map(np.add, *models).parts.items()) == [("b", 4), ("a", 2)]
    for pair in (plain, models[0].parts), (models[0].parts, plain):
        assert tree.map(np.add, *pair) == {"a": 2, "b": 4}
    structure = tree.structure([models[0].parts])
    others = [plain], [{"a": 1, "c": 2}], [{"a": 1, "b": [2]}], [plain, plain]
    assert [structure.pairs_with(tree.structure(x)) for x in others] == [True, False, False, False]


@pytest.mark.parametrize(
    ("build", "place"),
    [
        (lambda x: nn.Sequential(x, nn.relu, x), ".layers[2].weight"),
        (lambda x: Holder(a=nn.Sequential(x), b={"c": Holder(d=x)}), ".b['c'].d.weight"),
        (lambda x: Holder(a=x, b=x.weight), ".b"),
        (lambda x: nn.Sequential(x, x.replace(bias=None)), ".layers[1].weight"),
        (lambda x: nn.Sequential(x, nn.relu).replace_at("layers.1", x), ".layers[1].weight"),
    ],
)
def test_weights_in_two_places_are_refused(build, place):
    with pytest.raises(ValueError, match=re.escape(f"is also `{place}`")):
        build(nn.Dense(3, 3, key=KEY))


@pytest.mark.parametrize(
    "container",
    [
        lambda x: {x},
        lambda x: {"a": x}.values(),
        lambda x: type("Ordered", (dict,), {})(a=x),
        lambda x: dataclasses.make_dataclass("Parts", ["a"])([x]),
    ],
)
def test_a_container_cannot_hide_a_layer_from_training(container):
    with pytest.raises(TypeError, match="no pytree, so that layer would never be trained"):
        Holder(parts=container(nn.Dense(3, 3, key=KEY)))


def test_what_is_not_trained_may_be_in_two_places():
    drop, mask, start = nn.Dropout(), nn.State(np.ones(3)), tracer.numpy.eye(3, dtype=np.float32)
    alike = [nn.Dense(3, 3, key=KEY, init=lambda *_: start) for _ in range(2)]
    assert Holder(a=[drop, mask], b=[drop, mask], c=alike).parameter_count == 24
