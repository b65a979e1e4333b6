"""`python -m tracer.jax script.py [arguments]` runs a script under `tracer.jax.enable()`."""

import argparse
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tracer.jax import enable


class _EnablingFinder:
    """This waits for the script to import JAX, since it may first set variables that JAX reads."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "jax":
            return None
        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_enable(module: Any) -> None:
                execute(module)
                enable(strict=self.strict)

            spec.loader.exec_module = execute_and_enable
        return spec


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tracer.jax", description=__doc__)
    parser.add_argument("--strict", action="store_true", help="raise rather than leave it to XLA")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.script.is_file():
        parser.error(f"expected a Python file, got {options.script}")
    sys.argv[:] = sys.argv[len(sys.argv) - len(options.arguments) - 1 :]
    sys.path[0] = str(options.script.resolve().parent)
    sys.meta_path.insert(0, _EnablingFinder(options.strict))
    runpy.run_path(str(options.script), run_name="__main__")


if __name__ == "__main__":
    main()
