"""An adaptor for each framework. A process imports only the one that it times."""

from pkgutil import resolve_name

from .base import Framework

ADAPTORS = {
    "tracer": "functional:Tracer",
    "jax": "functional:Jax",
    "torch": "pytorch:Eager",
    "torch.compile": "pytorch:Compiled",
    "pytensor": "symbolic:PyTensor",
}


def load(name: str) -> Framework:
    try:
        return resolve_name(f"{__name__}.{ADAPTORS[name]}")()
    except ModuleNotFoundError as error:
        if name == "tracer":
            raise
        raise NotImplementedError(f'{error}; pip install ".[bench]" brings the peers') from error
