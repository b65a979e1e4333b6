"""The schedules of varied programs, for a fixed processor and model. Nothing here is run.

A change of the passes or of the model may rightly change a row. Time the program before and after.
"""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer import lax, nn
from tracer.backends.codegen.host import Target
from tracer.backends.cpu import pipeline
from tracer.backends.cpu.cost_model import CostModel, using_model
from tracer.backends.cpu.schedule.double_buffering import Swap
from tracer.backends.loop_ir.stages import Stage
from tracer.backends.loop_ir.steps import all_steps

AVX512 = Target("x86-64-v4", "", 64, 32, has_fma=True, has_avx512=True)
AVX2 = Target("x86-64-v3", "", 32, 16, has_fma=True, has_avx512=False)


def schedules(function, shapes, target=AVX512):
    """A line for each piece of each stage's schedule, and for each swap."""
    graph = tracer.make_ir(function)(*[np.empty(x, np.float32) for x in shapes])
    with using_model(CostModel()):
        steps = all_steps(pipeline.plan(graph, (), target).steps)
    texts = [
        str(x.schedule) if isinstance(x, Stage) else "swap" * isinstance(x, Swap) for x in steps
    ]
    return [line for text in texts for line in text.splitlines()]


def diffuse(u):
    return lax.fori_loop(0, 9, lambda _, u: tnp.roll(u, 1, 0) + tnp.roll(u, 1, 1), u)


def recur(h, w):
    return lax.fori_loop(0, 50, lambda _, h: tnp.tanh(h @ w), h)


def places(count, size):
    return tnp.arange(count) ** 2 % size


# Each row is a function and the shapes of its arguments, and then the lines of its schedules.
ROWS = {
    "tiny": [(tnp.add, (3,), (3,)), "i0 < 3 unroll 3; inlined"],
    "collapsed map": [(tnp.add, (8, 10, 12), (8, 10, 12)), "i2 < 960 vector 16"],
    "broadcast map": [(tnp.add, (8, 10, 64), (64,)), "i1 < 80, i2 < 64 vector 16 unroll 4"],
    "threaded map": [(tnp.exp, (64, 4096)), "tile 4: i1 < 16384 vector 16 unroll 2"],
    "long dependency": [
        (lambda x: tnp.tanh(tnp.log1p(tnp.exp(tnp.sin(x)))), (16384,)),
        "tile 1024: i0 < 1024 vector 64",
    ],
    "transpose": [(lambda x: x.T + 1, (48, 64)), "i1 < 64 unroll 8, i0 < 48 vector 16"],
    "row sums": [
        (lambda x: x.sum(1), (64, 256)),
        "i0 < 64 unroll 8, reduce i1 < 256 vector 16; transpose totals along i0",
    ],
    "column sums": [
        (lambda x: x.sum(0), (1024, 64)),
        "i0 < 64 vector 16 unroll 2, reduce i1 < 1024 unroll 4",
    ],
    "long sum": [
        (tnp.sum, (2**22,)),
        "split-K in 16 chunks",
        "tile 262144: reduce i0 < 262144 vector 16 unroll 8 in blocks 16x128",
        "reduce i0 < 16",
    ],
    "softmax": [
        (nn.softmax, (4096, 512)),
        "tile 4: i0 < 4 unroll 4, reduce i1 < 512 vector 16 unroll 2; transpose totals along i0",
        "tile 4: i0 < 4 unroll 2, reduce i1 < 512 vector 16; transpose totals along i0; "
        "prefetch next tile",
        "tile 4: i0 < 4, i1 < 512 vector 16 unroll 4; prefetch next tile",
    ],
    "small matmul": [
        (tnp.matmul, (24, 32), (32, 64)),
        "i1 < 64 vector 16 unroll 4, i0 < 24 unroll 4, reduce i2 < 32",
    ],
    "matrix by vector": [
        (tnp.matmul, (64, 256), (256,)),
        "i0 < 64 unroll 8, reduce i1 < 256 vector 16; transpose totals along i0",
    ],
    "transposed matmul": [
        (lambda a, b: a @ b.T, (48, 32), (64, 32)),
        "i1 < 32 unroll 8, i0 < 64 vector 16",
        "i1 < 64 vector 16 unroll 4, i0 < 48 unroll 6, reduce i2 < 32; packed",
    ],
    "large matmul": [
        (tnp.matmul, (1536, 1024), (1024, 1024)),
        "tile 128: i0 < 1024, i1 < 128 vector 16 unroll 4",
        "tile 128, 2 K-blocks: i0 < 1536 unroll 6, i1 < 128 vector 16 unroll 4, "
        "reduce i2 < 512; prefetch results; packed",
    ],
    "deep matmul": [
        (tnp.matmul, (1536, 8192), (8192, 1024)),
        "tile 512: i1 < 524288 vector 16 unroll 4",
        "split-K in 16 chunks",
        "tile 512: i0 < 1536 unroll 6, i1 < 1024 vector 16 unroll 4, reduce i2 < 512; "
        "prefetch results; packed",
        "tile 32: i1 < 32768 vector 16 unroll 8, reduce i2 < 16",
    ],
    "tall matmul": [
        (tnp.matmul, (6144, 64), (64, 128)),
        "tile 96: i1 < 128 vector 16 unroll 4, i0 < 96 unroll 6, reduce i2 < 64; prefetch results",
    ],
    "gram matrix": [
        (lambda x: x.T @ x, (65536, 32)),
        "tile 16: i1 < 32 vector 16 unroll 2, i0 < 16 unroll 8, "
        "reduce i2 < 65536 in blocks 64x1024",
    ],
    "padded rows": [
        (lambda x: tnp.pad(x, 1)[2:, 2:] + x, (16, 2048)),
        "tile 2: i0 < 2, i1 < 2048 vector 16 unroll 4; peel interior",
    ],
    "stencil loop": [
        (diffuse, (32, 128)),
        "i1 < 4096 vector 16 unroll 4",
        "i0 < 32, i1 < 128 vector 16; peel interior",
        "swap",
        "i1 < 4096 vector 16 unroll 4",
    ],
    "batched loop": [
        (recur, (512, 16), (16, 16)),
        "tile 32: i1 < 512 vector 16 unroll 4",
        "tile 32: i0 < 32 unroll 16, i1 < 16 vector 16, reduce i2 < 16",
        "tile 32: i1 < 512 vector 16 unroll 2",
    ],
    "gathered rows": [
        (lambda x: x[places(64, 20000)], (20000, 128)),
        "i0 < 64 vector 8",
        "i0 < 64, i1 < 128 vector 16 unroll 4; prefetch rows",
    ],
    "scatter": [
        (lambda x: tnp.zeros(100, x.dtype).at[places(2**18, 100)].add(x), (2**18,)),
        "i0 < 100 vector 16 unroll 2",
        "tile 2048: i0 < 2048 vector 8",
        "privatised in 16 chunks",
        "tile 2048: i0 < 2048",
        "i0 < 100 vector 16",
    ],
}


@pytest.mark.parametrize("name", ROWS)
def test_a_program_gets_its_schedule(name):
    (function, *shapes), *expected = ROWS[name]
    assert schedules(function, shapes) == expected


def test_a_register_tile_fits_the_targets_registers():
    assert schedules(tnp.matmul, [(24, 32), (32, 64)], AVX2) == [
        "i1 < 64 vector 8 unroll 2, i0 < 24 unroll 6, reduce i2 < 32"
    ]


@pytest.mark.parametrize(
    "name",
    [
        "pack_operands",
        "double_buffer",
        "form_chains",
        "privatise",
        "inline_tiny_stages",
        "block_matmuls",
        "prefetch_tiles",
        "vectorise",
        "tile_registers",
        "order_panels",
        "block_sums",
        "peel_interior",
        "prefetch_accesses",
    ],
)
def test_some_row_notices_if_a_pass_is_switched_off(monkeypatch, name):
    monkeypatch.setattr(pipeline, name, lambda steps, *_: steps)
    assert any(schedules(f, shapes) != expected for (f, *shapes), *expected in ROWS.values())


def test_kernels_shows_each_schedule():
    kernels = tracer.jit(lambda x: x + 1, backend="cpu").lower(np.ones((), np.float32)).kernels()
    assert kernels.endswith("\n  schedule: scalar; inlined")
