import dataclasses
import operator
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer import tree
from tracer.core.tree import MAX_DEPTH, broadcast_prefix, leaf_paths, static_key

Point = namedtuple("Point", "x y")


@tree.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    bias: object
    scale: object = dataclasses.field(default=1, metadata={"static": True})


@tree.register_pytree_node_class
class Box:
    def __init__(self, content, options):
        self.content, self.options = content, options

    def tree_flatten(self):
        return [self.content], self.options

    @classmethod
    def tree_unflatten(cls, options, children):
        return cls(*children, options)


@dataclasses.dataclass(frozen=True)
class Options:
    rate: object


TREES = st.recursive(
    st.integers() | st.none(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.text(max_size=2), inner, max_size=3),
        st.dictionaries(st.integers(), inner, max_size=3).map(OrderedDict),
        st.builds(Point, inner, inner),
        st.builds(Layer, inner, inner),
    ),
    max_leaves=10,
)


@given(TREES)
def test_round_trip(value):
    leaves, structure = tree.flatten(value)
    rebuilt = tree.unflatten(structure, leaves)
    assert rebuilt == value
    assert tree.structure(rebuilt) == structure
    assert hash(tree.structure(rebuilt)) == hash(structure)
    assert structure.num_leaves == len(leaves)


@given(TREES)
def test_paths_lead_to_their_leaves(value):
    leaves, structure = tree.flatten(value)
    assert [eval(f"root{path}", {"root": value}) for path in leaf_paths(structure)] == leaves


def test_only_an_ordered_dict_keeps_its_order():
    assert tree.leaves({"b": 1, "a": 2}) == [2, 1]
    assert tree.leaves(OrderedDict(b=1, a=2)) == [1, 2]
    doubled = tree.map(lambda x: 2 * x, defaultdict(list, b=1, a=2))
    assert (doubled, doubled.default_factory) == ({"a": 4, "b": 2}, list)


def test_map_reduce_and_is_leaf():
    assert tree.map(operator.add, {"a": (1, None)}, {"a": (10, None)}) == {"a": (11, None)}
    assert tree.map(lambda n, items: n * items, [2], [[0]]) == [[0, 0]]
    assert tree.leaves([(1, 2), None], is_leaf=lambda x: not isinstance(x, list)) == [(1, 2), None]
    assert tree.reduce(operator.add, [1, (2, 3)]) == 6
    assert tree.reduce(operator.add, [], 7) == 7


def test_registered_class_may_have_a_dict_as_static_data():
    box = tree.map(str, Box([1], {"depth": 2}))
    assert (box.content, box.options) == (["1"], {"depth": 2})
    before = tree.structure(box)
    assert before in {tree.structure(Box([0], {"depth": 2}))}
    box.options["depth"] = 3
    assert tree.structure(box) != before


def test_broadcast_prefix():
    axes = broadcast_prefix((0, None), ({"a": 1, "b": 2}, [3]), lambda x: x is None)
    assert axes == [0, 0, None]


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: (x,), lambda x: frozenset([x]), lambda x: {x: 0}, Options],
)
def test_static_data_tells_equal_numbers_apart(wrap):
    values = [1, 1.0, True, np.float32(1), 0, 0.0, -0.0, np.float32(0), np.float32(-0.0)]
    assert len({static_key(wrap(value)) for value in values}) == len(values)
    assert len({tree.structure(Layer(0, 0, wrap(value))) for value in values}) == len(values)
    assert static_key(wrap(1.5)) == static_key(wrap(3 / 2))


def test_static_nan_matches_itself():
    assert static_key(float("nan")) == static_key(float("nan"))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ([{"w": Layer(1, [2, 3])}], r"\[0\]\['w'\].bias: expected \(\*, \*\), got \[\*, \*\]"),
        ([{"w": Layer(1, (2,))}], r"\[0\]\['w'\].bias: expected \(\*, \*\), got \(\*,\)"),
        ([{"w": Layer(1, (2, 3), 1.0)}], r"\[0\]\['w'\]: .*static=\(1,\).*static=\(1.0,\)"),
        ([{"v": 1}], r"\[0\]: expected \{'w'.*got \{'v'"),
        (None, "the root"),
    ],
)
def test_a_difference_is_named_by_its_path(other, message):
    with pytest.raises(ValueError, match=f"differ at {message}"):
        tree.map(operator.add, [{"w": Layer(1, (2, 3))}], other)


def test_cyclic_and_deep_trees():
    cycle = {}
    cycle["self"] = [cycle]
    with pytest.raises(ValueError, match="contains itself"):
        tree.flatten(cycle)
    deep = 0
    for _ in range(MAX_DEPTH):
        deep = [deep]
    assert tree.structure(tree.map(max, deep, deep)) == tree.structure(deep)
    with pytest.raises(ValueError, match="levels deep"):
        tree.flatten([deep])


def test_misuse():
    with pytest.raises(ValueError, match="needs 2 leaves, got 3"):
        tree.unflatten(tree.structure((0, 0)), [1, 2, 3])
    with pytest.raises(TypeError, match="structure and then leaves"):
        tree.unflatten([1], tree.structure(0))
    with pytest.raises(TypeError, match="can be sorted"):
        tree.flatten({1: 0, "a": 0})
    with pytest.raises(ValueError, match="already"):
        tree.register_pytree_node_class(Box)
    with pytest.raises(TypeError, match="needs a dataclass"):
        tree.register_dataclass(Box)
    with pytest.raises(ValueError, match="named once"):
        tree.register_dataclass(Options, ["rate"], ["rate"])
