import pytest

from tracer.backends.codegen.builder import Kernel
from tracer.backends.codegen.kernel_ir import POINTER, Module, check
from tracer.core.dtypes import FLOAT32, INT64
from tracer.core.errors import InvalidIRError


def new_kernel():
    k = Kernel(Module(), "scale", [POINTER, FLOAT32])
    return k, *k.parameters


def test_pure_instructions_are_shared_and_leave_their_loops():
    k, data, factor = new_kernel()
    with k.loop(8) as i:
        place = k.offset(data, i, 4)
        k.store(k.offset(data, i, 4), k.load(place, FLOAT32) * (factor + 1))
    check(k.module)
    assert repr(k.module).splitlines() == [
        "kernel scale(v0: pointer, v1: f32):",
        "  v2: f32 = add(v1, 1)",
        "  v3: i64 = loop(8):",
        "    v4: pointer = offset(v0, v3, 4)",
        "    v5: f32 = load(v4)",
        "    v6: f32 = mul(v5, v2)",
        "    store(v4, v6)",
    ]


def test_nothing_moves_out_of_a_branch():
    k, data, factor = new_kernel()
    with k.when(factor > 0):
        k.load(data, FLOAT32, unchanging=True)
    assert [value.op for value in k.function.body] == ["lt", "when"]


def test_the_checker_finds_a_value_used_outside_its_loop():
    k, data, _ = new_kernel()
    with k.loop(8):
        value = k.load(data, FLOAT32)
    k.store(data, value)
    with pytest.raises(InvalidIRError, match="out of scope"):
        check(k.module)


def test_the_checker_finds_mixed_types():
    k, data, factor = new_kernel()
    k.store(data, factor + k.load(data, INT64))
    with pytest.raises(InvalidIRError, match="mixes types"):
        check(k.module)
