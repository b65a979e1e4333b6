"""Builds and installs PyCUDA, which ships no wheel and does not link without a driver."""

import importlib.util
import os
import sys
import sysconfig
import tarfile

from .toolchain import CACHE, COMPILER, TOOLKIT, building, run

VERSION = "2026.1"
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
BOOST = "bpl-subset/bpl_subset/libs"


def install_pycuda():
    if not importlib.util.find_spec("pycuda"):
        run(*PIP, "install", *build_wheel().glob("*.whl"))


def build_wheel():
    """The folder that holds the wheel for this Python."""
    folder = CACHE / f"pycuda-{VERSION}-{sysconfig.get_config_var('SOABI')}"
    if folder.exists():
        return folder
    with building(folder) as scratch:
        # One environment serves both steps, where pip would make one for each.
        tools = scratch / "tools"
        run(*PIP, "install", "--no-compile", "--target", tools, "setuptools>=77")
        environment = os.environ | {"PYTHONPATH": str(tools), "CC": COMPILER, "CXX": COMPILER}
        only_pycuda = ("--no-deps", "--no-build-isolation")
        download = ("download", *only_pycuda, "--no-binary=pycuda", f"pycuda=={VERSION}")
        run(*PIP, *download, cwd=scratch, env=environment)
        with tarfile.open(scratch / f"pycuda-{VERSION}.tar.gz") as archive:
            archive.extractall(scratch, filter="data")

        source = scratch / f"pycuda-{VERSION}"
        _configure(source)
        _join_boost(source)
        run(*PIP, "wheel", *only_pycuda, "--wheel-dir", scratch / "out", source, env=environment)
    return folder


def _configure(source):
    """Links against an empty library of the driver's name, so that any driver will do later."""
    empty = ("-shared", "-Wl,-soname,libcuda.so.1", "-x", "c++", os.devnull)
    run(COMPILER, *empty, "-o", source / "libcuda.so")
    settings = {
        "CUDA_ROOT": str(TOOLKIT),
        "CUDA_ENABLE_CURAND": False,
        "CUDADRV_LIB_DIR": [str(source)],
        "CXXFLAGS": ["-O0", "-g0", "-w"],  # Tests need it soon, and do not need it fast.
        "LDFLAGS": ["-Wl,--no-as-needed", f"-L{source}", "-lcuda"],
    }
    lines = [f"{name} = {value!r}\n" for name, value in settings.items()]
    (source / "siteconf.py").write_text("".join(lines))


def _join_boost(source):
    """Makes one unit of Boost.Python's many files, which all read the same large headers."""
    folder = source / BOOST / "python"
    parts = [path.rename(path.with_suffix(".part")) for path in sorted(folder.rglob("*.cpp"))]
    (folder / "all.cpp").write_text("".join(f'#include "{part}"\n' for part in parts))
