"""The processor that we compile for."""

import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from tracer.core.locking import once

CACHE_LINE = 64
IS_X86 = llvm.get_process_triple().startswith("x86_64")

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
    """The host, or the level of x86-64 that `TRACER_CPU` names."""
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
