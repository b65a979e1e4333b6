"""The stand-in driver catches what a card would get wrong, and passes what it would get right."""

import ctypes
import re

import numpy as np
import pytest

from tests.processes import run_python
from tests.standin.sketches import TRUE_ON_ODD_THREADS, Bench

pytestmark = pytest.mark.gpu


@pytest.fixture
def bench(standin):
    """Needs the stand-in, so that no faulty kernel ever reaches a real card."""
    with Bench(standin) as bench:
        yield bench


@pytest.fixture(params=["forwards", "backwards"])
def any_order(request, standin):
    with standin.backwards(request.param == "backwards"):
        yield


SWAP = "st.shared.u32 [%slot], %t; {} xor.b64 %a, %slot, 4; ld.shared.u32 %r0, [%a];"
KEEP = "st.global.u32 [%own], %r0;"
ONE_BYTE_EACH = "cvt.u64.u32 %a, %t; add.s64 %a, %a, %data; st.global.u8 [%a], %t;"

# The body, the number of blocks, and the first words that it leaves.
RIGHT = {
    "barrier": (SWAP.format("bar.sync 0;") + KEEP, 1, [1, 0, 3, 2]),
    "warp barrier": (SWAP.format("bar.warp.sync -1;") + KEEP, 1, [1, 0, 3, 2]),
    "barrier after exits": (
        "setp.ge.u32 %p, %t, 2; @%p exit;" + SWAP.format("barrier.sync 0;") + KEEP,
        1,
        [1, 0, 0, 0],
    ),
    "tally": (TRUE_ON_ODD_THREADS + "bar.red.popc.u32 %r0, 0, %p;" + KEEP, 1, [32, 32]),
    "equal writes": ("st.global.u32 [%data], 7;", 3, [7, 0]),
    "bytes of a word": (ONE_BYTE_EACH + "ld.global.u8 %r0, [%a];", 1, [0x03020100]),
    "atomics": ("atom.add.u32 %r0, [%data], 1; red.global.max.s32 [%data+4], %t;", 3, [192, 63]),
    "volatile": ("ld.volatile.global.u32 %r0, [%data]; red.global.or.b32 [%data], %t;", 2, [63]),
    "shared is each block's own": ("st.shared.u32 [%slot], %b;", 3, [0]),
    "generic shared": (
        "cvta.shared.u64 %a, %slot; st.u32 [%a], %t; ld.shared.u32 %r0, [%slot];" + KEEP,
        1,
        [0, 1, 2],
    ),
    "butterfly": ("shfl.sync.bfly.b32 %r0, %t, 2, 31, -1;" + KEEP, 1, [2, 3, 0, 1]),
    "down in fours": ("shfl.sync.down.b32 %r0, %t, 1, 0x1c1f, -1;" + KEEP, 1, [1, 2, 3, 3, 5]),
    "up in fours": ("shfl.sync.up.b32 %r0, %t, 1, 0x1c00, -1;" + KEEP, 1, [0, 0, 1, 2, 4]),
    "broadcast": ("shfl.sync.idx.b32 %r0, %t, 5, 31, -1;" + KEEP, 1, [5] * 32 + [37]),
    "ballot": (TRUE_ON_ODD_THREADS + "vote.sync.ballot.b32 %r0, %p, -1;" + KEEP, 1, [0xAAAAAAAA]),
}

# The body, the number of blocks, and what the fault says.
WRONG = {
    "no barrier": (SWAP.format(""), 1, "race: .* no barrier between"),
    "no second barrier": (SWAP.format("bar.sync 0;") + "st.shared.u32 [%slot], 0;", 1, "race"),
    "write after a read": (
        "xor.b64 %a, %slot, 4; ld.shared.u32 %r0, [%a]; shfl.sync.idx.b32 %r1, %t, 0, 31, -1;"
        "st.shared.u32 [%slot], 0;",
        1,
        "race: writes what thread .* read",
    ),
    "warp barrier between warps": (
        SWAP.replace(", 4;", ", 128;").format("bar.warp.sync -1;"),
        1,
        "race",
    ),
    "shuffle as a barrier": (SWAP.format("shfl.sync.idx.b32 %r1, %t, 0, 31, -1;"), 1, "race"),
    "one of many readers writes": (
        "ld.global.u32 %r0, [%data]; setp.eq.u32 %p, %t, 0; bar.warp.sync -1;"
        "@%p st.global.u32 [%data], 1;",
        1,
        "race",
    ),
    "blocks write": ("bar.sync 0; st.global.u32 [%own], %b;", 2, "race: .* of another block"),
    "blocks add": ("ld.global.u32 %r0, [%own]; add.u32 %r0, %r0, 1;" + KEEP, 2, "another block"),
    "plain read of an atomic": (
        "red.global.add.u32 [%data], 1; bar.sync 0; ld.global.u32 %r0, [%data];",
        2,
        "another block",
    ),
    "word over bytes": (ONE_BYTE_EACH + "ld.global.u32 %r0, [%data];", 1, "race"),
    "stale cache": ("ld.global.nc.u32 %r0, [%own];" + KEEP, 1, r"ld\.global\.nc"),
    "past the end": (
        "ld.global.u32 %r0, [%own+772];",
        1,
        r"thread \(63,0,0\): out of bounds: load of 4 bytes at offset 1024 of .* 1024 bytes",
    ),
    "before the start": ("st.u32 [%own+-4], 0;", 1, "out of bounds: store .* offset -4 "),
    "past shared": ("st.shared.u32 [%slot+4], 0;", 1, "out of bounds: .* 256 of shared tile"),
    "past local": (".local .u32 x[2]; ld.local.u32 %r0, [x+8];", 1, "out of bounds: .* local x"),
    "shared as global": ("ld.global.u32 %r0, [%slot];", 1, "out of bounds: .* no live allocation"),
    "misaligned": ("ld.global.v2.u32 {%r0, %r1}, [%own];", 1, "misaligned: load of 8 bytes"),
    "divergent barrier": (
        TRUE_ON_ODD_THREADS + "@%p bar.sync 0;\n@!%p bar.sync 0;",
        1,
        "divergent barrier",
    ),
    "divergent shuffle": (
        TRUE_ON_ODD_THREADS + "@%p shfl.sync.bfly.b32 %r0, %t, 2, 31, -1;",
        1,
        "divergent shuffle: thread 0 has exited",
    ),
    "trap": ("trap;", 1, "trap"),
}

# What the manual says of the cases in which a card differs from a CPU.
CORNERS = {
    "shl.b32 %r0, 1, 32;": 0,
    "shr.s32 %r0, -8, 99;": 0xFFFFFFFF,
    "shf.l.wrap.b32 %r0, 0x80000000, 1, 33;": 3,
    "bfe.s32 %r0, 0xf0, 4, 4;": 0xFFFFFFFF,
    "bfe.u32 %r0, -1, 30, 8;": 3,
    "bfi.b32 %r0, 0xff, 0, 28, 8;": 0xF0000000,
    "prmt.b32 %r0, 0x11228344, 0x55667788, 0x7490;": 0x5588FF44,
    "lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x1a;": 0x1A,
    "mul.hi.s32 %r0, -2, 3;": 0xFFFFFFFF,
    "div.s32 %r0, 0x80000000, -1;": 0x80000000,
    "cvt.rzi.s32.f32 %r0, 0f7f800000;": 0x7FFFFFFF,
    "cvt.rzi.u32.f32 %r0, 0fbfc00000;": 0,
    "cvt.rzi.s32.f32 %r0, 0f7fc00000;": 0,
    "cvt.rni.s32.f32 %r0, 0f40200000;": 2,
    "cvt.sat.u8.s32 %r0, 300;": 255,
    "cvt.rz.f32.u32 %r0, 0x1ffffff;": 0x4BFFFFFF,
    "cvt.rna.tf32.f32 %r0, 0f3f801000;": 0x3F802000,
    "add.rp.f32 %r0, 0f3f800000, 0f00000001;": 0x3F800001,
    "min.f32 %r0, 0f7fc00000, 0f3f800000;": 0x3F800000,
    "max.NaN.f32 %r0, 0f7fc00000, 0f3f800000;": 0x7FFFFFFF,
    "max.f32 %r0, 0f80000000, 0f00000000;": 0,
    "copysign.f32 %r0, 0fbf800000, 0f40000000;": 0xC0000000,
    "set.ltu.u32.f32 %r0, 0f7fc00000, 0f00000000;": 0xFFFFFFFF,
    "red.global.add.f32 [%own], 0f00000001; ld.global.u32 %r0, [%own];": 0,
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes(bench, any_order, name):
    body, blocks, expected = RIGHT[name]
    assert bench.run(body, blocks=blocks)[: len(expected)].tolist() == expected


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_is_caught(bench, any_order, name):
    body, blocks, message = WRONG[name]
    fault = bench.fault_of(bench.run, body, blocks=blocks)
    assert re.match(rf"kernel sketch, line \d+, block \(\d,0,0\), .*{message}", fault), fault


@pytest.mark.parametrize("body", CORNERS)
def test_corner_cases_follow_the_manual(bench, body):
    assert bench.run(body + KEEP, threads=1)[0] == CORNERS[body]


def test_order_can_be_reversed(bench, standin):
    body = "mad.lo.u32 %r1, %b, 100, %t; atom.global.exch.b32 %r0, [%data], %r1;"
    assert bench.run(body, blocks=2)[0] == 163
    with standin.backwards():
        assert bench.run(body, blocks=2)[0] == 0


def test_fresh_memory_is_poisoned(bench):
    for load in ["ld.shared.u32 %r0, [%slot];", ".local .u32 x; ld.local.u32 %r0, [x];"]:
        assert np.isnan(bench.run(load + KEEP, blocks=1).view(np.float32)[:64]).all()
    assert np.isnan(bench.cuda.from_device(bench.cuda.mem_alloc(64), 8, np.float64)).all()


def test_tensor_cores_take_fragments_as_the_manual_lays_them_out(bench):
    a, b, c = (np.random.default_rng(0).integers(-9, 9, s) for s in [(16, 8), (8, 8), (16, 8)])
    group, member = np.divmod(np.arange(32), 4)
    of_a = [a[group + row, member + column] for column in (0, 4) for row in (0, 8)]
    of_b = [b[member + row, group] for row in (0, 4)]
    of_c = [(group + row, 2 * member + column) for row in (0, 8) for column in (0, 1)]
    data = np.array([*of_a, *of_b, *(c[place] for place in of_c)], np.float32)
    body = "".join(f"ld.global.b32 %r{n}, [%own+{128 * n}];" for n in range(10))
    body += """mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32
        {%r6, %r7, %r8, %r9}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%r6, %r7, %r8, %r9};"""
    body += "".join(f"st.global.b32 [%own+{128 * n}], %r{n};" for n in range(6, 10))
    result = bench.run(body, threads=32, data=data)
    np.testing.assert_array_equal(result[6:], [(a @ b + c)[place] for place in of_c])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"body": "frobnicate.b32 %r0;"}, "unsupported instruction `frobnicate.b32`"),
        ({"body": "add.odd.u32 %r0, 1, 2;"}, "unsupported instruction `add.odd.u32`"),
        ({"body": ".shared .b8 large[49152];"}, "over 48 KB"),
        ({"body": "ld.param.u64 %a, [pointer+8];"}, "out of bounds of `pointer`"),
        ({"parameters": ", .param .b8 large[4089]"}, "over 4 KB"),
        ({"parameters": ", .param .u32 count"}, "8 bytes of parameters, where the kernel takes 12"),
        ({"target": "sm_120"}, "cannot run the target `sm_120`"),
        ({"target": "sm_75", "body": "griddepcontrol.wait;"}, "sm_90 is needed"),
        ({"threads": 1025}, "a block of (1025,1,1)"),
        ({"blocks": 0}, "a grid of (0,1,1)"),
        ({"bounds": ".maxntid 32"}, "allows 32 threads"),
        ({"bounds": ".reqntid 128, 1, 1"}, "requires 128 threads"),
    ],
)
def test_limits_on_modules_and_launches(bench, options, message):
    assert message in bench.fault_of(bench.run, **options)


def test_memory_that_is_freed_or_elsewhere_is_out_of_reach(bench):
    kernel, freed = bench.load("st.global.u32 [%own], 1;"), bench.cuda.mem_alloc(256)
    address = int(freed)
    freed.free()
    bench.launch(kernel, address)
    assert "no live allocation" in bench.fault_of(bench.cuda.Context.synchronize)
    with Bench(bench.standin, device=1):
        elsewhere = bench.cuda.mem_alloc(256)
    bench.launch(kernel, elsewhere)
    assert "wrong device" in bench.fault_of(bench.cuda.Context.synchronize)


def test_running_out_of_memory_is_no_fault(bench, standin):
    with standin.memory_limit(standin.count("live_bytes") + 1000):
        with pytest.raises(bench.cuda.MemoryError):
            bench.cuda.mem_alloc(1001)
        bench.cuda.mem_alloc(1000)


def test_work_waits_until_its_own_stream_is_waited_for(bench, standin):
    first, second = bench.cuda.Stream(), bench.cuda.Stream()
    kernel, flag = bench.load("st.global.u32 [%data], 1;"), bench.mapped_word()
    bench.launch(kernel, flag.ctypes.data, stream=first)
    second.synchronize()
    assert (flag[0], standin.count("launches"), standin.count("kernels_run")) == (0, 1, 0)
    second.wait_for_event(bench.cuda.Event().record(first))
    second.synchronize()
    assert (flag[0], standin.count("kernels_run")) == (1, 1)


def test_only_pageable_memory_is_read_when_a_copy_is_asked_for(bench):
    stream, target = bench.cuda.Stream(), bench.cuda.mem_alloc(4)
    for source, expected in [(np.zeros(1, np.uint32), 0), (bench.mapped_word(), 1)]:
        bench.cuda.memcpy_htod_async(target, source, stream)
        source[0] = 1
        assert bench.cuda.from_device(target, 1, np.uint32)[0] == expected


def test_the_host_can_stop_an_endless_kernel(bench):
    stream, flag = bench.cuda.Stream(), bench.mapped_word()
    spin = "again: ld.volatile.global.u32 %r0, [%data]; setp.eq.u32 %p, %r0, 0; @%p bra again;"
    kernel = bench.load(spin)
    bench.launch(kernel, flag.ctypes.data, stream=stream)
    was_done = stream.is_done()
    flag[0] = 1
    stream.synchronize()
    assert not was_done and stream.is_done()


def test_a_captured_graph_runs_at_each_replay(bench, standin):
    assert bench.replay(["red.global.add.u32 [%data], 1;"] * 2, times=3) == 2 * 3 * 64
    counts = [standin.count(name) for name in ["graph_launches", "kernels_run", "launches"]]
    assert counts == [3, 6, 0]


def test_allocating_spoils_a_capture(bench):
    library, stream = ctypes.CDLL("libcuda.so.1"), bench.cuda.Stream()
    handle, graph, invalidated = ctypes.c_void_p(stream.handle), ctypes.c_void_p(), 901
    assert library.cuStreamBeginCapture_v2(handle, 0) == 0
    with pytest.raises(bench.cuda.Error, match="capturing"):
        bench.cuda.mem_alloc(4)
    assert library.cuStreamEndCapture(handle, ctypes.byref(graph)) == invalidated


def test_a_kernel_that_starts_early_must_wait_for_the_one_before(bench):
    write, read = "st.global.u32 [%data], 5;", "ld.global.u32 %r0, [%data];"
    wait = "griddepcontrol.wait;"
    assert bench.replay([write, wait + read], overlaps=True) == 5
    assert bench.replay(["", read + wait], overlaps=True) == 0
    for body, message in [(read + wait, "reads"), (write + wait, "writes"), ("", "starts early")]:
        assert f"race: {message}" in bench.fault_of(bench.replay, [write, body], overlaps=True)


@pytest.mark.parametrize(
    ("environment", "codes"),
    [
        ({}, "0 201 3"),  # success, no context, and not initialised in the child
        ({"STANDIN_DEVICES": "0"}, "100 3 100"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "100 3 100"),
    ],
)
def test_a_new_process_and_its_child(standin, environment, codes):
    script = """if True:
        import ctypes, os
        cuda = ctypes.CDLL("libcuda.so.1")
        print(cuda.cuInit(0), cuda.cuCtxSynchronize(), flush=True)
        if os.fork() == 0:
            os._exit(cuda.cuInit(0))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(script, **environment).split() == codes.split()
