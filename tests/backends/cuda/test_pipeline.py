"""What the compiler makes of programs, which needs no GPU: launches, registers and instructions."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from benchmarks.frameworks.functional import Tracer
from benchmarks.programs import Training
from benchmarks.workloads import FRESH, WORKLOADS
from tests.standin.toolchain import TOOLKIT
from tracer import lax, nn
from tracer.backends.cuda.ir import Launch, Verification
from tracer.backends.cuda.pipeline import compile_graph
from tracer.backends.cuda.target import Target
from tracer.backends.loop_ir.steps import Repeat

H100, T4 = Target(90, 132), Target(75, 40)
OPS = Tracer("cpu", None)


def array(*shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


def compiled(function, *arguments, donated=(), target=H100):
    return compile_graph(tracer.make_ir(function)(*arguments), donated, target)


def kinds(executable):
    return [type(step) for step in executable.steps]


def workload(name, target=H100):
    chosen = WORKLOADS[name]
    program = chosen.make(OPS, np.random.default_rng(0), chosen.standard)
    if not isinstance(program, Training):
        return compiled(program.function, *program.arguments, target=target)
    state = [program.parameters, program.initial_velocities()]
    donated = range(len(tracer.tree.leaves(state)))
    return compiled(
        OPS.training_step(program), *state, *program.data, donated=donated, target=target
    )


# These take seconds each, so they are assembled for one card only.
CONVOLUTIONAL = {"mnist_cnn", "residual_block", "depthwise_block"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, id=f"{name}-sm_{target.capability}")
        for name in WORKLOADS
        if name not in FRESH
        for target in ([H100] if name in CONVOLUTIONAL else [T4, H100])
    ],
)
@pytest.mark.slow
def test_workloads_assemble_without_spills(name, target, tmp_path):
    source = tmp_path / "program.ptx"
    source.write_text(ptx := workload(name, target).ptx)
    ptxas = shutil.which("ptxas") or TOOLKIT / "bin" / "ptxas"
    command = [ptxas, "-v", f"-arch=sm_{target.capability}", source, "-o", tmp_path / "cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    spilt = [int(count) for count in re.findall(r"(\d+) bytes spill", report)]
    assert len(spilt) >= 2 * ptx.count(".entry") > 0
    assert not any(spilt)


@pytest.mark.parametrize("shape", [(7, 10), (2048, 512), (100_003, 10), (8, 12, 999, 1000)])
def test_softmax_and_layer_norm_are_one_launch_with_no_arena(shape):
    x, row = array(*shape), array(shape[-1])
    for executable in compiled(nn.softmax, x), compiled(OPS.layer_norm, x, row, row):
        assert kinds(executable) == [Launch]
        assert executable.arena_bytes == 0


@pytest.mark.parametrize(
    ("name", "launches"),
    [("linreg", 1), ("cosine_net", 1), ("layernorm_grad", 1), ("mnist_mlp", 3)],
)
def test_launches_in_a_step(name, launches):
    assert kinds(workload(name)) == [Launch] * launches


def oscillate(state):
    return lax.fori_loop(0, 1000, lambda _, x: x + 0.01 * tnp.sin(x[::-1]), state)


def recur(weights, state):
    return lax.fori_loop(0, 100, lambda _, h: tnp.tanh(h @ weights), state)


def test_small_and_batched_loops_are_one_launch():
    assert kinds(compiled(oscillate, array(2))) == [Launch]
    assert kinds(compiled(tracer.vmap(oscillate), array(100_000, 2))) == [Launch]
    assert kinds(compiled(recur, array(64, 64), array(256, 64))) == [Launch]
    timed = tracer.vmap(lambda x: lax.fori_loop(0, 99, lambda i, x: x * tnp.cos(0.1 * i), x))
    assert Repeat not in kinds(compiled(timed, array(100_000, 2)))
    ragged = tracer.vmap(lambda x: lax.while_loop(lambda x: x > 1, tnp.sqrt, x))
    assert kinds(compiled(ragged, array(100_000))) == [Launch, Verification]
    halve = compiled(
        lambda x: lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x), array(500)
    )
    assert kinds(halve) == [Launch, Verification]


def test_a_loop_of_large_products_gets_the_whole_gpu_for_each():
    assert Repeat in kinds(compiled(recur, array(4096, 4096), array(64, 4096)))


def test_a_stencils_loop_runs_in_the_memory_of_its_result():
    def diffuse(u):
        return lax.fori_loop(0, 9, lambda _, u: tnp.roll(u, 1, 0) + tnp.roll(u, -1, 1), u)

    assert kinds(compiled(diffuse, array(2048, 2048))) == [Launch, Repeat]


def test_a_deep_and_skinny_product_is_split_among_blocks():
    first, _ = compiled(lambda a, b: a.T @ b, array(10**6, 8), array(10**6, 4)).steps
    assert first.thread_blocks >= H100.processors


def test_a_product_and_its_epilogue_are_one_launch():
    layer = compiled(lambda x, b: nn.relu(x @ x + b), array(2048, 2048), array(2048))
    assert kinds(layer) == [Launch]
    assert layer.arena_bytes == 0


def test_tensor_cores_are_used_only_where_precision_allows():
    def has_them(precision, target):
        square = compiled(lambda x: tnp.matmul(x, x, precision=precision), x, target=target)
        return "mma.sync" in square.ptx

    x = array(1024, 1024)
    assert has_them("tensorfloat32", H100)
    assert not has_them(None, H100)
    assert not has_them("tensorfloat32", T4)


def test_elementwise_kernels_move_whole_vectors_and_never_contract():
    ptx = compiled(lambda x, y: x * x - y * y, array(2**24), array(2**24)).ptx
    accesses = re.findall(r"(?:ld|st)\.global\S*\.[fb]32", ptx)
    assert accesses
    assert all(".v4" in access for access in accesses)
    # Only an instruction that names its rounding is safe from the driver's contraction.
    assert set(re.findall(r"\b(?:fma|mul|sub)\S*\.f32", ptx)) == {"mul.rn.f32", "sub.rn.f32"}
