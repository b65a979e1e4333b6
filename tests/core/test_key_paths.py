"""Key paths, and the rest of `tree` and `tree_util`."""

import collections
import dataclasses
import functools
import operator

import numpy as np
import pytest

import tracer
from tests.checks import assert_same
from tracer import ShapeError, nn, tree, tree_util
from tracer.flatten_util import ravel_pytree
from tracer.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, Partial, SequenceKey, keystr

Point = collections.namedtuple("Point", "x y")


@tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    value: object
    label: str = tree.static(default="none")


@tree_util.register_pytree_node_class
class Box:
    def __init__(self, content):
        self.content = content

    def tree_flatten(self):
        return [self.content], None

    @classmethod
    def tree_unflatten(cls, aux, children):
        return cls(*children)


@tree_util.register_pytree_with_keys_class
class Labelled(Box):
    def tree_flatten_with_keys(self):
        return [("inside", self.content)], None


@tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Factor:
    value: int


def test_each_kind_of_container_has_its_own_key():
    nested = {"b": [Point(1, None)], "a": (Record(2), Box(3), Labelled(4))}
    assert tree.leaves_with_path(nested) == [
        ((DictKey("a"), SequenceKey(0), GetAttrKey("value")), 2),
        ((DictKey("a"), SequenceKey(1), FlattenedIndexKey(0)), 3),
        ((DictKey("a"), SequenceKey(2), "inside"), 4),
        ((DictKey("b"), SequenceKey(0), GetAttrKey("x")), 1),
    ]
    assert tree.flatten_with_path(nested)[1] == tree.structure(nested)
    assert tree_util.flatten_one_level_with_keys({"k": [1]}) == ([(DictKey("k"), [1])], ("k",))


def test_paths_are_spelt_as_in_python():
    model = {"head": nn.Dense(2, 3, key=tracer.random.key(0))}
    paths = [path for path, _ in tree.leaves_with_path(model)]
    assert sorted(map(keystr, paths)) == ["['head'].bias", "['head'].weight"]
    assert {keystr(path, simple=True, separator="/") for path in paths} == {
        "head/bias",
        "head/weight",
    }


def test_mapping_with_paths_stops_at_a_leaf_and_takes_other_trees():
    def label(path, x, y):
        return keystr(path), x, y

    found = tree.map_with_path(label, [(1, 2)], [3], is_leaf=lambda x: isinstance(x, tuple))
    assert found == [("[0]", (1, 2), 3)]


def test_trees_are_transposed_broadcast_and_reduced():
    rows = [{"a": 1, "b": (2, 3)}, {"a": 4, "b": (5, 6)}]
    assert tree.transpose(tree.structure([0, 0]), None, rows) == {
        "a": [1, 4],
        "b": ([2, 5], [3, 6]),
    }
    assert tree.broadcast({"a": 7, "b": 8}, rows[0]) == {"a": 7, "b": (8, 8)}
    assert tree.reduce_associative(lambda a, b: f"({a}{b})", list("abcde")) == "(((ab)(cd))e)"
    assert tree.reduce_associative(operator.add, [], identity=0) == 0
    assert (tree.all(rows), tree.all([1, (0,)])) == (True, False)
    with pytest.raises(ValueError, match="trees differ"):
        tree.transpose(tree.structure([0, 0]), None, [(1, 2), (3,)])


def test_structures_are_taken_apart_and_joined():
    whole = tree.structure(([1], 2))
    parts = tree_util.treedef_children(whole)
    assert (tree_util.treedef_tuple(parts), whole.num_nodes) == (whole, 4)
    assert list(map(tree_util.treedef_is_leaf, parts)) == [False, True]
    assert (tree_util.all_leaves([1, "a"]), tree_util.all_leaves([1, ()])) == (True, False)
    assert list(map(tree_util.is_tree_node, [Point, Box, int])) == [True, True, False]


def test_a_static_class_passes_through_jit():
    scaled = tracer.jit(lambda x, factor: x * factor.value)
    assert (scaled(1, Factor(2)), scaled(1, Factor(3))) == (2, 3)


def test_a_partial_is_an_argument_whose_own_arguments_are_traced():
    traces = []

    def affine(label, a, x, *, b):
        traces.append(label)
        return a * x + b

    call, named = tracer.jit(lambda f, x: f(x)), functools.partial(affine, "text")
    assert [call(Partial(named, a, b=1.0), 3.0) for a in (2.0, 4.0)] == [7, 13]
    assert traces == ["text"]
    slopes = tracer.grad(call)(Partial(Partial(named, 2.0), b=1.0), 3.0)
    assert (slopes.args, slopes.keywords) == ((3,), {"b": 1})


def test_ravelling_keeps_order_shapes_and_dtypes():
    mixed = {
        "w": np.float32([[1, 2], [3, 4]]),
        "b": np.int8(5),
        "empty": np.zeros((0, 2), np.float32),
    }
    flat, unravel = ravel_pytree(mixed)
    assert_same(flat, np.float32([5, 1, 2, 3, 4]))
    assert_same(tracer.jit(unravel)(flat), mixed)
    assert ravel_pytree([np.float32(1)])[1](np.ones(1))[0].dtype == np.float64
    assert ravel_pytree({})[0].shape == (0,)
    with pytest.raises(ShapeError, match="5 elements"):
        unravel(np.ones(6))


def test_a_write_to_what_a_captured_partial_holds_is_seen():
    weights = np.ones(2)
    weighted = Partial(lambda w, x: w.sum() * x, weights)
    call = tracer.jit(lambda x: weighted(x))
    assert call(1.0) == 2
    weights[0] = 5
    assert call(1.0) == 6
