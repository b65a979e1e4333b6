"""The processor that we compile for, and the emitter of LLVM IR for it."""

import os
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from tracer.core.dtypes import BOOL, UINT8, DType
from tracer.core.process import once

from .kernel_ir import Function, Module, Value, base_of
from .llvm_emitter import FunctionWriter, emit, type_name

CACHE_LINE = 64
IS_X86 = llvm.get_process_triple().startswith("x86_64")
CHOSEN_MODEL: ContextVar[Any] = ContextVar("cost_model", default=None)
"""A cost model to use in place of the host's own."""

# The architecture levels that `TRACER_CPU` may name, with the features that we ask about.
_SSE = ("sse4.2",)
_AVX2 = (*_SSE, "avx", "avx2", "fma")
_LEVELS = {
    "x86-64-v2": _SSE,
    "x86-64-v3": _AVX2,
    "x86-64-v4": (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
}


@dataclass(frozen=True)
class Target:
    name: str
    features: str
    """LLVM's list, such as `+avx2,-avx512f`."""
    vector_bytes: int
    registers: int
    has_fma: bool
    has_avx512: bool


def current_target() -> Target:
    """Return the host, or the level of x86-64 that `TRACER_CPU` names."""
    return _target(os.environ.get("TRACER_CPU", ""))


def runnable_levels() -> list[str]:
    host = llvm.get_host_cpu_features()
    return [level for level, needs in _LEVELS.items() if all(map(host.get, needs))]


@once
def _target(level: str) -> Target:
    host = llvm.get_host_cpu_features()
    name, features = llvm.get_host_cpu_name(), host.flatten()
    available = {feature for feature, present in host.items() if present}
    if level:
        runnable = runnable_levels()
        if level not in runnable:
            raise ValueError(
                f"TRACER_CPU must name a level that this machine runs ({runnable}), "
                f"got {level!r}.\nUnset it to compile for this machine."
            )
        name, features, available = level, "", set(_LEVELS[level])
    if not IS_X86:
        return Target(name, features, 16, 32, has_fma=True, has_avx512=False)
    if available.issuperset(_LEVELS["x86-64-v4"]):
        return Target(name, features, 64, 32, has_fma=True, has_avx512=True)
    vector_bytes = 32 if "avx2" in available else 16
    return Target(name, features, vector_bytes, 16, "fma" in available, has_avx512=False)


@once
def cache_sizes(folder: str = "/sys/devices/system/cpu/cpu0/cache") -> dict[int, int]:
    """Return the bytes of each level of the first core's data cache, as far as Linux tells."""
    sizes = {}
    for cache in sorted(Path(folder).glob("index*")):
        with suppress(OSError, ValueError):
            kind, level, size = [(cache / x).read_text().strip() for x in ("type", "level", "size")]
            if kind != "Instruction" and (kilobytes := int(size.removesuffix("K"))) > 0:
                sizes[int(level)] = 1024 * kilobytes
    return sizes


def tuned_cache_sizes() -> dict[int, int]:
    """Return the sizes to compile for. A named level has none, so that machines round alike."""
    return {} if os.environ.get("TRACER_CPU") else cache_sizes()


def model_key() -> object:
    """Return what settles the CPU's cost model, for the key of the compilation cache. A call that
    finds its code there is spared importing the model, which takes a tenth of its time."""
    return CHOSEN_MODEL.get() or tuned_cache_sizes()


# LLVM turns a blend with the old contents into a masked store only if it fills a register.
_SMALLEST_REGISTER_BYTES = 16
_FLOAT_BYTES = 4


def emit_for_cpu(module: Module) -> str:
    return emit(module, _X86Writer if IS_X86 else FunctionWriter)


class _X86Writer(FunctionWriter):
    """Avoids a miscompile of masked stores on x86-64.

    With AVX-512, LLVM merges a truncation into the masked store that follows it. If the mask turns
    out to be a constant with one true lane, LLVM 22's `reduceMaskedStoreToScalarStore` then stores
    the untruncated element, and so overwrites up to seven bytes beyond it (llvm-project #179489).

        store(p, trunc(x), mask=[1, 0, 0, 0])   is emitted as   store(p, trunc(x)[0])
        store(p, trunc(x), mask=m)              is emitted as   store(p, fence(trunc(x)), mask=m)
    """

    def __init__(self, function: Function, declarations: dict[str, str]) -> None:
        super().__init__(function, declarations)
        self.loaded: set[Value] = set()
        """The base addresses from which the function has loaded a vector so far."""

    def _load(self, value: Value, pointer: Value, mask: Value | None = None) -> str:
        if value.lanes > 1:
            self.loaded.add(base_of(pointer))
        if (lane := _only_lane(pointer, mask)) is None:
            return super()._load(value, pointer, mask)
        element = Value(value.kernel, "load", (), value.dtype, 1)
        self.names[element] = super()._load(element, self.lane_address(pointer, lane, value.dtype))
        zeros = f"{type_name(value.dtype, value.lanes)} zeroinitializer"
        return self.assign(f"insertelement {zeros}, {self.typed(element)}, i32 {lane}")

    def _store(self, value: Value, pointer: Value, x: Value, mask: Value | None = None) -> str:
        if (lane := _only_lane(pointer, mask)) is not None:
            element = Value(x.kernel, "extract", (x,), x.dtype, 1, lane)
            self.names[element] = self._extract(element, x)
            return super()._store(value, self.lane_address(pointer, lane, x.dtype), element)
        if self.may_be_miscompiled(pointer, x, mask):
            x = self.fenced(x)
        return super()._store(value, pointer, x, mask)

    def lane_address(self, pointer: Value, lane: int, dtype: DType) -> Value:
        address = Value(pointer.kernel, "offset", (pointer,), pointer.dtype, 1)
        offset = lane * dtype.itemsize
        self.names[address] = self.assign(f"getelementptr i8, {self.typed(pointer)}, i64 {offset}")
        return address

    def may_be_miscompiled(self, pointer: Value, x: Value, mask: Value | None) -> bool:
        """Tell whether LLVM might find both a truncation and a mask of one lane in this store.

        It folds masks that the builder does not, and it makes truncations of its own, as in a
        product of bytes. So only the types and a literal mask can rule the fault out.
        """
        if x.dtype.kind == "f" or x.dtype.itemsize == 8 or x.lanes == 1 or pointer.lanes > 1:
            return False
        if mask is not None:
            return mask.op != "constant"
        fills_register = x.lanes * x.dtype.itemsize >= _SMALLEST_REGISTER_BYTES
        return fills_register and base_of(pointer) in self.loaded

    def fenced(self, x: Value) -> Value:
        """Return `x` as it is stored, behind a barrier that LLVM's combines cannot see through.

        The fence makes no instruction. It takes only floats, so the bits pass through it as those.
        """
        dtype = UINT8 if x.dtype == BOOL else x.dtype
        name, type = self.convert(self.name(x), x.dtype, dtype, x.lanes), type_name(dtype, x.lanes)
        count = x.lanes * dtype.itemsize // _FLOAT_BYTES
        floats, suffix = (f"<{count} x float>", f"v{count}f32") if count else ("half", "f16")
        name = self.assign(f"bitcast {type} {name} to {floats}")
        name = self.invoke(floats, f"@llvm.arithmetic.fence.{suffix}", [f"{floats} {name}"])
        result = Value(x.kernel, "bitcast", (x,), dtype, x.lanes)
        self.names[result] = self.assign(f"bitcast {floats} {name} to {type}")
        return result


def _only_lane(pointer: Value, mask: Value | None) -> int | None:
    """Return the lane that a literal mask picks from consecutive elements, if it picks just one."""
    if mask is None or mask.op != "constant" or pointer.lanes > 1:
        return None
    lanes = mask.attribute if isinstance(mask.attribute, tuple) else ()
    return lanes.index(True) if sum(lanes) == 1 else None
