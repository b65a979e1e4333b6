"""Programs in which the fuzzer has found a fault."""

import pytest

from tests.fuzz.comparisons import Comparison, compare
from tests.fuzz.programs import Program


def _program(source, dtype="float64", **shapes):
    return Program(source, {name: (shape, dtype) for name, shape in shapes.items()})


@pytest.mark.gpu
def test_totals_fit_shared_memory_however_they_are_unrolled():
    source = """
def program(x0, x1, x2, x3, x4, x5, x6, x7, x8, x9):
    v1 = tnp.concatenate([tnp.logaddexp(x1, x0), x2, x3], 1)
    v2 = (v1 @ x4.T) / 10
    v3 = v2[((x5 > 0) * 7 + tnp.arange(2) ** 2) % 66 - 33, ::-2]
    v4 = tnp.mean(v1, (0, 1), keepdims=True)
    v5 = v3 @ x6
    v6 = v2 - v4
    v7 = v5[:, :1, 4:]
    v8 = (x6 @ x7) / 4
    v9 = x6.at[::-2, ((x8 > 0) * 1 + tnp.arange(17) ** 2) % 34 - 17].set(x9)
    return [v6, v7, v8, v9, x6, v5]
"""
    shapes = dict(x0=(33, 64), x1=(64,), x2=(33, 17), x3=(33, 17), x4=(17, 98), x5=(33, 2))
    shapes |= dict(x6=(9, 17), x7=(17, 65), x8=(17,), x9=(5, 17))
    compare(_program(source, **shapes), Comparison("GPU"))


@pytest.mark.gpu
def test_a_value_that_both_parts_of_a_split_sum_read_is_kept_for_other_readers():
    source = """
@gradient
def program(x0, x1, x2, x3):
    v0 = nn.log_softmax(x0, 1)
    v1 = tnp.max(v0, (0, 1, 2), keepdims=True)
    v2 = v0 @ x1
    v3 = x0 @ x1
    v6 = (v2 @ x2)[:, ((x3 > 0) * 101 + tnp.arange(33) ** 2) % 34 - 17]
    v7 = nn.logsumexp(tnp.sin(v1), 1)
    return [v3, v6, v7, tnp.pad(tnp.tril(x3, -1), [(0, 3), (0, 1)]).T, v7]
"""
    program = _program(source, x0=(3, 1, 31), x1=(31,), x2=(1, 17), x3=(1, 33))
    compare(program, Comparison("GPU, any plan", donates=True, seed=3653213200))


@pytest.mark.gpu
def test_a_convolution_with_one_window_has_the_right_gradient():
    source = """
@gradient
def program(x, kernel):
    return [lax.conv_general_dilated(x, kernel, [1], "VALID")]
"""
    compare(_program(source, x=(1, 2, 2), kernel=(3, 2, 2)), Comparison("GPU"))


def test_a_tap_adds_to_what_the_tap_before_it_stored():
    source = """
def program(x, kernel):
    return [lax.conv_transpose(x, kernel, [2, 3], "SAME", [2, 1], ("NCHW", "HWIO", "NHWC"))]
"""
    compare(_program(source, x=(10, 8, 1, 5), kernel=(3, 4, 8, 1)), Comparison("tuned"))


def test_a_deep_product_that_adds_to_its_result_is_not_split():
    source = """
def program(x, kernel):
    return [lax.conv_general_dilated(x, kernel, [1], [(0, 3)], [3], [2], ("WCN", "WIO", "NWC"))]
"""
    compare(_program(source, x=(1, 784, 1), kernel=(1, 784, 33)), Comparison("tuned"))


def test_totals_are_not_split_among_as_many_chunks_for_ever():
    program = _program("def program(x):\n    return [(x | x).all(0)]", "int64", x=(8, 257, 3))
    compare(program, Comparison("threads"))
