import numpy as np
import pytest

import tracer
from tracer import primitives as prim
from tracer.core.primitive import REGISTRY, Kind
from tracer.core.tracing import to_array

VIEWS = {"broadcast", "reshape", "transpose", "slice", "windows"}
WITHOUT_OPERANDS = {"constant", "iota"}
WITHOUT_FLOATS = {"check", "true_places"}
LINEAR = VIEWS | {"pad", "concatenate", "add", "sub", "neg", "mul", "div", "select", "convert"}
LINEAR |= {"reduce_sum", "dot", "call", "gather", "scatter"}
LINEAR |= {"checkpoint", "custom_linear", "scan", "while", "cond", "only_used", "stop_gradient"}
LINEAR |= {"solve", "swap_rows", "triangular_solve", "convolve", "cumulate", "overlap_add"}
LINEAR |= {"collective", "repeated_collective", "corner", "tied", "all_examples", "linear_solve"}
LINEAR |= {"real", "imag", "complex", "fft"}
FLAT = {"floor", "ceil", "round", "trunc", "sign", "floor_divide", "stop_gradient", "bitcast"}


@pytest.mark.parametrize("name", sorted(REGISTRY.keys() - WITHOUT_OPERANDS))
def test_every_primitive_has_its_rules(name):
    primitive = REGISTRY[name]
    assert primitive.batch
    assert (primitive.kind is Kind.VIEW) == (name in VIEWS)
    assert (primitive.jvp is None) == (name in WITHOUT_FLOATS)
    assert (primitive.transpose is not None) == (name in LINEAR)
    if type(primitive) is prim.Elementwise and "f" in primitive.kinds and not primitive.compares:
        assert bool(primitive.tangents) == (name not in FLAT)


@pytest.mark.parametrize(("shape", "axis"), [((2**25,), 0), ((2**25, 2), 0), ((2, 2**25), 1)])
def test_long_float32_sums_are_accurate_along_any_axis(shape, axis):
    ones = prim.full(shape, 1, np.float32)
    assert np.all(np.asarray(prim.reduce_sum(ones, (axis,))) == 2**25)


def test_a_long_contiguous_float32_sum_is_accurate():
    assert prim.reduce_sum(to_array(np.ones(2**25, np.float32), borrow=True), (0,)).item() == 2**25


@pytest.mark.parametrize(
    ("dtype", "least", "greatest"),
    [(np.float32, -np.inf, np.inf), (np.int8, -128, 127), (np.bool_, False, True)],
)
def test_an_empty_extremum_is_the_identity(dtype, least, greatest):
    empty = to_array(np.zeros(0, dtype))
    assert prim.reduce_max(empty, (0,)).item() == least
    assert prim.reduce_min(empty, (0,)).item() == greatest


@pytest.mark.parametrize(
    "formula",
    ["ij,jk->ik", "ij,kj->ki", "bij,bkj->kbi", "ij,ij->", "i,j->ji", "ijk,kj->i", ",i->i"],
)
def test_dot_is_einsum(formula):
    groups = formula.replace("->", ",").split(",")
    sizes = {"b": 2, "i": 3, "j": 4, "k": 5}
    rng = np.random.default_rng(0)
    a, b = (rng.integers(9, size=[sizes[label] for label in group]) for group in groups[:2])
    labels = [[ord(label) for label in group] for group in groups]
    result = prim.dot(to_array(np.asarray(a)), to_array(np.asarray(b)), labels)
    np.testing.assert_array_equal(result, np.einsum(formula, a, b))


def test_a_result_is_weak_only_if_its_operands_are():
    weak, strong = to_array(2.0), to_array(np.array(2.0))
    assert prim.mul(weak, 3).weak
    assert prim.select(to_array(True), weak, weak).weak
    assert not prim.mul(weak, strong).weak
    assert not prim.less(weak, weak).weak
    assert not prim.convert(weak, np.float64).weak


MISUSES = {
    r"add needs shapes that broadcast.*f32\[2,3\] and f32\[2\]": (
        lambda x: prim.add(x, prim.reduce_sum(x, (1,)))
    ),
    "select needs shapes": lambda x: prim.select(prim.less(x, 0), prim.reshape(x, (6,)), 0),
    "one dtype": lambda x: prim.mul(x, prim.convert(x, np.float64)),
    "sin needs floats or": lambda x: prim.sin(prim.convert(x, np.int32)),
    "boolean condition": lambda x: prim.select(x, x, x),
    "one width": lambda x: prim.bitcast(x, np.int64),
    "6 elements": lambda x: prim.reshape(x, (4,)),
    "match its target": lambda x: prim.broadcast_to(x, (3,)),
    "exactly once": lambda x: prim.transpose(x, (0, 0)),
    "stay within": lambda x: prim.slice_axis(x, 1, 1, 2, 2),
    "0 or more": lambda x: prim.pad(x, (-1, 0), (0, 0)),
    "except along axis 0": lambda x: prim.concatenate([x, prim.transpose(x, (1, 0))], 0),
    "increasing axes": lambda x: prim.reduce_sum(x, (2,)),
    "axis 1 of `a` to match axis 0": lambda x: prim.dot(x, x, ((0, 1), (1, 2), (0, 2))),
}


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("message", MISUSES)
def test_operands_that_do_not_fit_are_refused(message, traced):
    function = tracer.make_ir(MISUSES[message]) if traced else MISUSES[message]
    with pytest.raises((tracer.ShapeError, tracer.DTypeError), match=message):
        function(to_array(np.ones((2, 3), np.float32)))
