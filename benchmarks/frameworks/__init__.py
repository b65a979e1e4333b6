"""An adaptor for each framework. A process imports only the one that it times."""

from pkgutil import resolve_name

from .base import Framework

ADAPTORS = {
    "tracer": "functional:Tracer",
    "jax": "functional:Jax",
    "jax.unrolled": "functional:UnrolledJax",
    "torch": "pytorch:Eager",
    "torch.graph": "pytorch:Graphed",
    "torch.compile": "pytorch:Compiled",
    "pytensor": "symbolic:PyTensor",
}
ON_CPU = [name for name in ADAPTORS if name != "torch.graph"]


def load(name: str, device: str, precision: str | None) -> Framework:
    try:
        return resolve_name(f"{__name__}.{ADAPTORS[name]}")(device, precision)
    except ModuleNotFoundError as error:
        if name == "tracer":
            raise
        raise NotImplementedError(f'{error}; pip install ".[bench]" brings the peers') from error
