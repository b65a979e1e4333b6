"""The optimisations, tested by the structure of what the compiler plans."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.programs import Compiled, assert_compiled_matches_eager, normal
from tracer import nn


def test_elementwise_work_with_several_results_is_one_loop():
    def function(x, y):
        shared = tnp.tanh(x * y)
        return shared + tnp.exp(shared), shared * y

    compiled = Compiled(function, normal(50), normal(50))
    assert len(compiled.stages) == 1
    assert compiled.writer.arena_bytes == 0


def test_views_are_never_copied():
    def function(x, image):
        return (tnp.roll(x, 1, 0)[::-2, 50:150] + tnp.pad(image.reshape(98, -1), 1)).sum(1)

    compiled = Compiled(function, normal(200, 200), normal(98, 7, 14))
    assert len(compiled.stages) == 1
    assert compiled.writer.arena_bytes == 0


def test_bias_and_activation_are_a_products_epilogue():
    compiled = Compiled(
        lambda x, w, b: nn.relu(x @ w + b), normal(8, 32), normal(32, 64), normal(64)
    )
    (stage,) = compiled.stages
    assert stage.factors


def test_softmax_is_one_chain_that_stores_only_tiles():
    compiled = Compiled(nn.softmax, normal(4096, 512))
    (chain,) = compiled.steps
    assert chain.extent == 4096
    assert chain.chunks > 1
    assert compiled.writer.arena_bytes == 0
    assert compiled.writer.scratch_bytes <= 64 * 1024


def test_a_gradient_over_many_rows_reads_the_data_in_one_pass():
    def loss(w, x, targets):
        return -(targets * nn.log_softmax(x @ w)).mean()

    compiled = Compiled(tracer.grad(loss), normal(200, 10), normal(30000, 200), normal(30000, 10))
    data = compiled.program.inputs[1]
    assert len([step for step in compiled.steps if data in step.reads]) == 1
    assert compiled.writer.arena_bytes < 30000 * 10 * 4


def test_a_short_last_axis_is_not_the_vector_axis():
    compiled = Compiled(lambda x, w: tnp.tanh(x[:, None] * w).sum(1), normal(64), normal(3))
    assert [stage.extents[stage.vector_axis] for stage in compiled.stages] == [64]


@pytest.mark.parametrize("count", [1024, 10240, 102400])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pairwise_differences_are_never_stored(count, dtype):
    def energy(x):
        return (1 / tnp.sqrt(((x[:, None] - x) ** 2).sum(-1) + 1)).sum()

    writer = Compiled(tracer.grad(energy), normal(count, 3, dtype=dtype)).writer
    assert writer.arena_bytes + writer.scratch_bytes < count * count * np.dtype(dtype).itemsize / 8


def test_dead_temporaries_share_memory():
    def layers(x, w):
        for _ in range(20):
            x = x @ w
        return x

    assert Compiled(layers, normal(2, 64), normal(64, 64)).writer.arena_bytes <= 2 * 2 * 64 * 4


def test_identical_stages_are_compiled_once():
    def layers(depth):
        def function(x, w):
            for _ in range(depth):
                x = tnp.tanh(x @ w)
            return x

        return Compiled(function, normal(1, 16), normal(16, 16)).text.count("define ")

    assert layers(12) == layers(3)


@pytest.mark.parametrize(
    ("function", "in_place"),
    [(lambda x: x * 2 + 1, True), (lambda x: x[::-1] * 2, False), (lambda x: x @ x, False)],
)
def test_a_result_overwrites_a_donated_input_only_where_that_is_safe(function, in_place):
    x = normal(64, 64)
    (result,) = Compiled(function, x, donated=[0]).program.results
    assert (result.overwrites is not None) == in_place
    donating = tracer.jit(function, donate_argnums=0)
    np.testing.assert_allclose(donating(tnp.asarray(x)), function(x), atol=1e-4)


def test_a_donated_input_is_not_overwritten_before_its_last_reader():
    def step(w, x):
        return w - 1, (x @ w.T).sum(0), w.T.sum(1)

    w, x = normal(600, 600), normal(50, 600)
    results = tracer.jit(step, donate_argnums=0)(tnp.asarray(w), x)
    for got, want in zip(results, step(w, x), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-2)


def test_a_long_unrolled_program_compiles():
    def chain(x):
        for _ in range(600):
            x = x * 0.999 + 0.001
        return x

    assert_compiled_matches_eager(chain, normal(40, dtype=np.float64))


def test_stages_print_their_loops():
    (stage,) = Compiled(lambda x: tnp.exp(x).sum(1), normal(2, 64)).stages
    assert repr(stage).splitlines() == [
        "for i0 < 2, reduce vector i1 < 64:",
        "  e0: f32 = input0:f32[2,64][i0, i1]",
        "  e1: f32 = exp(e0)",
        "  e2: f32 = reduce(e1, add)",
        "  result0:f32[2][i0] = e2",
    ]


def test_a_window_is_computed_in_one_pass_and_written_by_all_threads():
    def smooth(u):
        return u.at[1:-1, 1:-1].set((u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4)

    u = normal(500, 500)
    compiled = Compiled(smooth, u, donated=[0])
    assert compiled.steps == compiled.chains
    assert compiled.writer.arena_bytes <= u.nbytes
    assert_compiled_matches_eager(smooth, u)


def standardised(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred / tnp.sqrt((centred**2).mean(axes, keepdims=True) + 1e-5)


def test_sums_of_one_array_share_a_loop_and_their_work():
    def function(x):
        return (x * x + 1).sum(0), (x * x - 1).max(0)

    (stage,) = Compiled(function, normal(40, 32)).stages
    assert [expr.op for expr in stage.exprs if expr.op in ("load", "mul")] == ["load", "mul"]
    assert_compiled_matches_eager(function, normal(40, 32))


def test_a_stage_joins_one_that_groups_its_axes_otherwise():
    def function(x):
        y = tnp.tanh(x)
        return y, y.reshape(4, 2, 16).max(1)

    assert len(Compiled(function, normal(8, 16)).stages) == 1
    assert_compiled_matches_eager(function, normal(8, 16))


def test_tiles_run_through_a_batch_and_its_rows():
    def function(x):
        return standardised(x, -1)[1:] + nn.softmax(x)[:-1]

    x = normal(3, 7, 201, 256)
    assert [chain.extent for chain in Compiled(nn.softmax, x).chains] == [3 * 7 * 201]
    assert_compiled_matches_eager(function, x)


def test_the_gradient_of_a_batchs_normalisation_takes_two_passes():
    def gradient(x, cotangent):
        return tracer.vjp(lambda x: standardised(x, 0), x)[1](cotangent)

    x, cotangent = normal(20000, 32) + 3, normal(32, 20000).T.copy()
    compiled = Compiled(gradient, x, cotangent)
    assert len(compiled.chains) == 4  # The mean and the variance take the other two.
    assert_compiled_matches_eager(gradient, x, cotangent)
