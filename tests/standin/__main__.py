"""Prepares this environment for the GPU tests, where it has the tools."""

import sys
from concurrent.futures import ThreadPoolExecutor

from .bindings import install_pycuda
from .library import build_library
from .toolchain import missing_tool

if reason := missing_tool():
    print(f"Nothing is built for the GPU tests, as {reason}.", file=sys.stderr)
else:
    with ThreadPoolExecutor() as pool:
        library = pool.submit(build_library)
        install_pycuda()
    print(library.result())
