import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_source_folder_is_distributed():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *source.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for source in (ROOT / folder).rglob("*.py")
    }
    assert found == set(settings["packages"])


def test_importing_loads_no_optional_library():
    program = "import sys, tracer, tracer.datasets; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    optional = {
        "graphviz",
        "matplotlib",
        "mpi4py",
        "opt_einsum",
        "pooch",
        "requests",
        "safetensors",
        "scipy",
        "tqdm",
    }
    assert not optional & set(output.split())
