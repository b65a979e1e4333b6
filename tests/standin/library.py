"""Builds `libcuda.so.1`."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .toolchain import CACHE, COMPILER, TOOLKIT, building, run

NAME = "libcuda.so.1"
SOURCES = Path(__file__).parent
FLAGS = ("-std=c++17", "-fPIC", "-ffp-contract=off", f"-I{TOOLKIT / 'include'}")
# Without it each fused multiply-add is a call to the C library.
_PROCESSOR = Path("/proc/cpuinfo")
FUSING = ("-mfma",) if _PROCESSOR.exists() and " fma " in _PROCESSOR.read_text() else ()
# Each is compiled as one unit, since most of the time goes on the standard library's headers.
UNITS = {("device", "ptx"): ("-O2", "-fvisibility=hidden", *FUSING), ("driver",): ("-O0",)}


def build_library():
    """The folder that holds the library. It is built again only if a source has changed."""
    inputs = [*SOURCES.glob("*/*.cpp"), *SOURCES.glob("*/*.h"), SOURCES / "unsupported.txt"]
    contents = b"".join(path.read_bytes() for path in [*sorted(inputs), Path(__file__)])
    digest = hashlib.sha256(contents + repr((TOOLKIT.resolve(), FUSING)).encode()).hexdigest()
    folder = CACHE / f"standin-{digest[:16]}"
    if not folder.exists():
        with building(folder) as scratch, ThreadPoolExecutor() as pool:
            units = [(_join(folders), flags) for folders, flags in UNITS.items()]
            units.append((_unsupported_functions(), ()))
            objects = [scratch / f"{index}.o" for index in range(len(units))]
            list(pool.map(_compile, units, objects))
            exports = scratch / "exports"
            exports.write_text("{ global: cu[A-Z]*; standin_*; local: *; };")
            linking = f"-Wl,-soname,{NAME},--version-script,{exports},--no-undefined"
            run(COMPILER, "-shared", "-pthread", linking, *objects, "-o", scratch / "out" / NAME)
    return folder


def _join(folders):
    paths = [path for folder in folders for path in sorted((SOURCES / folder).glob("*.cpp"))]
    return "".join(f'#include "{path}"\n' for path in paths)


def _unsupported_functions():
    names = re.sub("#.*", "", (SOURCES / "unsupported.txt").read_text()).split()
    not_supported = 801  # `cuda.h` is left out, as it declares these with their real parameters
    return "".join(f'extern "C" int {name}() {{ return {not_supported}; }}\n' for name in names)


def _compile(unit, output):
    text, flags = unit
    run(COMPILER, *FLAGS, *flags, "-x", "c++", "-c", "-", "-o", output, input=text)
