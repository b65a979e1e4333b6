import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tracer.numpy as tnp
from tracer import grad, jit, lax, make_ir, nn, value_and_grad, vmap
from tracer import primitives as prim
from tracer.core.graph import check
from tracer.core.tracing import replay, to_array
from tracer.passes.pipeline import simplify
from tracer.transforms.rewriting import inline_calls


def simplified(function, *shapes):
    """The simplified graph, having checked that it computes what the traced one does."""
    rng = np.random.default_rng(0)
    arguments = [to_array(np.asarray(rng.normal(size=shape))) for shape in shapes]
    graph = make_ir(function)(*arguments)
    result = simplify(graph)
    check(result)
    assert result.output_types == graph.output_types
    pairs = zip(replay(result, arguments), replay(inline_calls(graph), arguments), strict=True)
    for found, expected in pairs:
        assert_allclose(found, expected, rtol=1e-9, atol=1e-9)
    return result


def names(graph):
    """The operations, leaving out constants and their broadcasts."""
    constants = {node.output for node in graph.nodes if node.primitive is prim.constant}
    return [
        node.primitive.name
        for node in graph.nodes
        if node.output not in constants
        and not (node.primitive.name == "broadcast" and node.inputs[0] in constants)
    ]


def largest_computed(graph):
    computed = [node for node in graph.nodes if node.primitive.name != "broadcast"]
    return max(var.type.size for node in computed for var in node.outputs)


def spread(x):
    return tnp.broadcast_to(x, (5, *x.shape))


# function of a[3,4], b[4,2] and v[4]; the operations left
CASES = [
    (lambda a, b, v: jit(lambda x: jit(tnp.sin)(x))(a) + tnp.sin(a), "sin add"),
    (lambda a, b, v: lax.stop_gradient(a) * 1 / 1, ""),
    (lambda a, b, v: tnp.negative(-a), ""),
    (lambda a, b, v: a + 0.0, "add"),
    (lambda a, b, v: a * 0.0, "mul"),
    (lambda a, b, v: a + -0.0, ""),
    (lambda a, b, v: a + -tnp.sin(a), "sin sub"),
    (lambda a, b, v: a / 8, "mul"),
    (lambda a, b, v: a / 3, "div"),
    (lambda a, b, v: a * 1e-300 / 2.0**-1074, "mul div"),
    (lambda a, b, v: a.astype(np.float32).astype(float), "convert convert"),
    (lambda a, b, v: tnp.where(tnp.ones(4) > 0, a, tnp.sin(a)), ""),
    (lambda a, b, v: a * tnp.exp(tnp.asarray([1.0, 2, 3, 4])).sum(), "mul"),
    (lambda a, b, v: tnp.zeros((999, 999)) + 1, ""),
    (lambda a, b, v: a.T.T.reshape(12).reshape(3, 4)[::-1][::-1], ""),
    (lambda a, b, v: a[1:, ::-1][1:, 1::2], "slice"),
    (lambda a, b, v: tnp.exp(spread(v)) * 2, "exp mul broadcast"),
    (lambda a, b, v: spread(a).transpose(1, 0, 2)[:, 2], ""),
    (lambda a, b, v: (b.T @ a.T).T, "dot"),
    (lambda a, b, v: (lambda k: k + k.T)(a @ tnp.sin(a).T), "sin dot transpose add"),
    (lambda a, b, v: -a @ v, "dot neg"),
    (lambda a, b, v: -a.T @ a[:, 0], "slice reshape neg dot"),
    (lambda a, b, v: (a * v).sum(1), "dot"),
    (lambda a, b, v: (a[:, :, None] * b).sum(1), "dot"),
    (lambda a, b, v: (a * tnp.sin(a)).sum(1), "sin mul reduce_sum"),
    (lambda a, b, v: v[:, None] @ v[None], "broadcast broadcast mul"),
    (lambda a, b, v: spread(v).sum(0), "mul"),
    (lambda a, b, v: spread(v).max(0), ""),
    (lambda a, b, v: a @ tnp.ones(4), "reduce_sum"),
    (lambda a, b, v: spread(v) @ b, "dot broadcast"),
    (lambda a, b, v: a[:, :0] @ b[:0] + a[:, :0].sum() + spread(v)[:0].prod(), ""),
]


@pytest.mark.parametrize(("function", "expected"), CASES, ids=range(len(CASES)))
def test_what_is_left(function, expected):
    assert names(simplified(function, (3, 4), (4, 2), (4,))) == expected.split()


def test_an_identity_matrix_stays_symbolic():
    graph = simplified(lambda: tnp.eye(20))
    assert all(node.output.type.size == 1 for node in graph.nodes if "value" in node.params)


def test_clipping_per_example_gradients_never_forms_them():
    def clipped(w, x):
        gradients = vmap(grad(lambda w, row: tnp.tanh(row @ w).sum()), (None, 0))(w, x)
        norms = tnp.sqrt((gradients**2).sum((1, 2)))
        scales = 1 / tnp.maximum(norms, 1)
        total = (gradients * scales[:, None, None]).sum(0)
        flat = (gradients.reshape(len(x), -1) ** 2).sum(1), vmap(tnp.vdot)(gradients, gradients)
        return total, flat, tnp.tensordot(scales, gradients, 1), (gradients * gradients).sum()

    # In float64, a branch takes the terms one by one if any factor is extreme.
    graph = simplified(clipped, (20, 21), (19, 20))
    usual = [node.params["branches"][0] for node in graph.nodes if node.subgraphs]
    assert max(map(largest_computed, [graph, *usual])) == 20 * 21
    narrow = simplify(make_ir(clipped)(np.ones((6, 7), "f4"), np.ones((5, 6), "f4")))
    assert largest_computed(narrow) == 6 * 7


def test_a_float64_sum_that_no_order_shortens_is_checked_only_once():
    def from_factors(a, b, c):
        return (a[:, None, None] * b[:, None] * c).sum(-1)

    (branch,) = [x for x in simplified(from_factors, *[(20, 10)] * 3).nodes if x.subgraphs]
    assert not any(node.subgraphs for graph in branch.subgraphs for node in graph.nodes)


def test_a_relu_networks_backward_pass_has_one_select_a_layer_and_no_mask_work():
    def loss(w1, b1, w2, b2, x):
        return (nn.relu(nn.relu(x @ w1 + b1) @ w2 + b2) ** 2).sum()

    found = names(simplified(grad(loss, (0, 1, 2, 3)), (4, 5), (5,), (5, 3), (3,), (2, 4)))
    assert found.count("select") <= 2 + 2
    assert not {"reduce_max", "bitwise_or"} & set(found)


def test_branches_that_meet_again_leave_no_mask():
    def elu(z):
        return tnp.where(z > 0, z, tnp.expm1(z))

    def loss(w1, w2, x):
        return elu(elu(x @ w1) @ w2).sum()

    found = names(simplified(grad(loss, (0, 1)), (4, 5), (5, 3), (2, 4)))
    assert found.count("select") == 1 + 2
    assert not {"reduce_max", "bitwise_or", "bitwise_and"} & set(found)


def test_the_masks_of_slices_that_cover_an_array_vanish():
    def gates(x):
        y = tnp.sin(x)
        return (y[:, :50] * y[:, 50:]).sum()

    assert "select" not in names(simplified(grad(gates), (100, 100)))


def test_the_logistic_loss_and_its_gradient_share_one_exponential():
    def loss(w, x, y):
        p = 1 / (1 + tnp.exp(-x @ w))
        return (-y * tnp.log(p) - (1 - y) * tnp.log(1 - p)).sum()

    found = names(simplified(value_and_grad(loss), (3,), (5, 3), (5,)))
    costly = [name for name in found if name in ("exp", "log1p", "div", "sigmoid", "logaddexp")]
    assert sorted(costly) == ["div", "exp", "log1p"]


def random_step(rng, x, earlier):
    """One view, reduction or product of `x`, whose operand may be a view of an earlier value."""
    axis = int(rng.integers(x.ndim)) if x.ndim else None
    size = int(rng.choice([0, 1, 2, 3], p=[0.04, 0.26, 0.4, 0.3]))

    def widened():
        place = int(rng.integers(x.ndim + 1))
        shape = (*x.shape[:place], size, *x.shape[place:])
        return prim.broadcast(x, shape, [i for i in range(len(shape)) if i != place])

    def partner():
        fitting = [y for y in earlier if y.ndim <= x.ndim]
        y = fitting[rng.integers(len(fitting))]
        places = sorted(rng.permutation(x.ndim)[: y.ndim].tolist())
        fits = all(n in (1, x.shape[place]) for n, place in zip(y.shape, places, strict=True))
        return prim.broadcast(y, x.shape, places) if fits else x

    def product():
        kept = [int(i) for i in rng.permutation(x.ndim) if rng.random() < 0.6]
        return prim.dot(x, partner(), (range(x.ndim), range(x.ndim), kept))

    steps = [lambda: x * partner(), lambda: x + partner(), lambda: -x, lambda: x**2, product]
    steps += [lambda: tnp.sin(x)] + [widened] * 3 * (x.ndim < 4)
    if axis is not None:
        steps += [
            lambda: x.sum(axis, keepdims=size == 1),
            lambda: x.sum(),
            lambda: x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])),
            lambda: prim.reduce_max(x, (axis,)) if x.size else x,
            lambda: x.transpose(rng.permutation(x.ndim).tolist()),
            lambda: x.reshape(rng.permutation(x.shape).tolist()),
            lambda: x[(slice(None),) * axis + (slice(None, None, size - 2 or 2),)],
            lambda: prim.pad(x, [int(i == axis) for i in range(x.ndim)], [0] * x.ndim),
        ]
    return steps[rng.integers(len(steps))]()


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_random_programs_and_their_gradients_keep_their_values(seed):
    def program(*inputs):
        rng, values = np.random.default_rng(seed), [tnp.tanh(x) for x in inputs]
        for _ in range(8):
            values.append(random_step(rng, values[-min(rng.geometric(0.8), 4)], values))
        return values[-1].sum(), values[-3:]

    simplified(value_and_grad(program, (0, 1, 2, 3), has_aux=True), (), (3,), (2,), (2, 3))


def test_the_negative_of_an_unsigned_integer_is_its_own_magnitude():
    assert jit(lambda x: abs(-x))(np.uint8(1)) == 255


def test_a_float32_sum_over_an_outer_product_overflows_no_sooner_for_being_factored():
    total = jit(lambda a, b: ((a[:, None] * b) ** 2).sum())
    assert_allclose(total(np.full(3, 1e20, np.float32), np.full(3, 1e-20, np.float32)), 9, 1e-6)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("shape", [(), (4, 1)])
def test_a_choice_between_a_table_and_its_update_touches_only_the_update(shape, order):
    def function(table, condition, rows, columns):
        updated = table.at[rows, columns].set(-1.0).at[rows[::-1], columns].add(0.5)
        return tnp.where(condition, *(updated, table)[::order])

    table, condition = np.arange(400.0).reshape(4, 100), np.resize([True, False], shape)
    arguments = tnp.asarray(table), condition, np.array([0, 1, 3, 0]), np.array([5, 6, 7, 5])
    nodes = jit(function).lower(*arguments).simplified.nodes
    assert [x.primitive.name for x in nodes if x.outputs and x.output.type.size == 400] == [
        "scatter"
    ] * 2
    np.testing.assert_array_equal(jit(function)(*arguments), function(*arguments))
