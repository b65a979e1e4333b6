"""Time Fourier transforms, complex arithmetic and sparse solvers beside JAX, PyTorch and SciPy.

A transform is named by its function, its operand's shape and its dtype, as in fft2,64x64,c8.
tracer and JAX compile each program. PyTorch compiles what is real, since it has no complex kernels
of its own to generate. SciPy's transforms have a worker for each core.
"""

import functools
import math
import os
import sys
import time
from contextlib import closing
from functools import partial
from importlib import import_module

import numpy as np
import scipy.fft
import scipy.sparse.linalg

from . import command, frameworks, report
from .frameworks.base import repeated
from .measure import Measurement, check_agreement, noting_failure, take_turns
from .programs import Function
from .report import figure, ratio
from .trial import Case, Trial
from .worker import Worker, Workers

FRAMEWORKS = {"tracer": "tracer", "jax": "JAX", "torch": "PyTorch", "scipy": "SciPy"}
GROUPS = {
    "one signal": [
        *(f"fft,{2**power},c8" for power in (10, 12, 14, 16, 18, 20)),
        *("fft,65536,c16", "rfft,262144,f4", "fft,1000,c8", "fft,10007,c8", "fft,44100,c8"),
    ],
    "images": ["fft2,64x64,c8", "fft2,256x256,c8", "fft2,1024x1024,c8", "rfft2,500x300,f8"],
    "batches": ["fft,8192x16,c8", "fft,4096x64,c8", "fft,1024x256,c8", "rfft,1000x400,f4"],
    "programs": ["vorticity_grad", "quantum_circuit", "stencil_cg", "sparse_product"],
}


def drawn(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    re, im = np.random.default_rng(0).standard_normal((2, *shape))
    return (re + 1j * im if dtype[0] == "c" else re).astype(dtype)


def vorticity_grad(framework: str, xp, side: int = 256):
    """Differentiate a Runge-Kutta step of two-dimensional turbulence, by the spectral method."""
    if framework == "scipy":
        raise NotImplementedError("it has no gradients")
    ky, kx = np.meshgrid(np.fft.rfftfreq(side, 1 / side), np.fft.fftfreq(side, 1 / side))
    squares = kx**2 + ky**2
    tables = [kx, ky, squares, 1 / np.maximum(squares, 1), squares < (side / 3) ** 2]

    def energy(vorticity, kx, ky, squares, inverse, kept):
        def rate(w):
            stream = w * inverse
            spectra = ky * stream, -kx * stream, kx * w, ky * w
            u, v, dx, dy = (xp.fft.irfft2(1j * z) for z in spectra)
            return -kept * xp.fft.rfft2(u * dx + v * dy) - 1e-3 * squares * w

        w = xp.fft.rfft2(vorticity)
        return (xp.fft.irfft2(w + 1e-2 * rate(w + 5e-3 * rate(w))) ** 2).sum()

    grad = import_module("torch.func" if framework == "torch" else framework).grad
    return grad(energy), [drawn((side, side), "f4"), *map(np.float32, tables)]


def quantum_circuit(framework: str, xp, qubits: int = 16, layers: int = 2):
    """Apply layers of one-qubit gates, each followed by a chain of controlled flips."""

    def circuit(state, gates):
        for layer in gates:
            for qubit in range(qubits):
                state = xp.einsum("ij,ajb->aib", layer[qubit], state.reshape(2**qubit, 2, -1))
            for qubit in range(qubits - 1):
                pairs = state.reshape(2**qubit, 4, -1)
                state = xp.stack([pairs[:, row] for row in (0, 1, 3, 2)], 1)
        return state.reshape(-1)

    gates = np.linalg.qr(drawn((layers, qubits, 2, 2), "c8")).Q
    return circuit, [drawn((2**qubits,), "c8"), gates]


def stencil_cg(framework: str, xp, side: int = 256, steps: int = 100):
    """Take steps of conjugate gradients on Poisson's equation, with no stored matrix."""
    b = drawn((side, side), "f8")
    if framework == "scipy":
        grid = scipy.sparse.linalg.LaplacianNd(b.shape, boundary_conditions="dirichlet", dtype="f8")
        solve = partial(scipy.sparse.linalg.cg, -grid.tosparse().tocsr(), rtol=0, maxiter=steps)
        return lambda b: solve(b.ravel())[0].reshape(b.shape), [b]

    def laplacian(x):
        padded = xp.pad(x, [(1, 1)] * 2)
        return 4 * x - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]

    if framework != "torch":
        cg = import_module(f"{framework}.scipy.sparse.linalg").cg
        return lambda b: cg(laplacian, b, tol=0, maxiter=steps)[0], [b]

    @xp.compile
    def step(x, residual, direction, size):
        image = laplacian(direction)
        length = size / (direction * image).sum()
        residual = residual - length * image
        new_size = (residual * residual).sum()
        return x + length * direction, residual, residual + new_size / size * direction, new_size

    def by_hand(b):
        state = xp.zeros_like(b), b.clone(), b.clone(), (b * b).sum()
        return functools.reduce(lambda state, _: step(*state), range(steps), state)[0]

    return by_hand, [b]


def sparse_product(framework: str, xp, side: int = 100_003, stored: int = 1_000_003):
    """Multiply a vector by a random sparse matrix, which for SciPy and PyTorch is in CSR form."""
    places = np.random.default_rng(0).integers(0, side, (2, stored), np.int32)
    matrix = scipy.sparse.csr_array((drawn((stored,), "f8"), tuple(places)), (side, side))
    if framework == "torch":
        parts = map(xp.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
        matrix = xp.sparse_csr_tensor(*parts, matrix.shape, check_invariants=False)
    elif framework != "scipy":
        sparse = import_module(f"{framework}.experimental.sparse")
        matrix = getattr(sparse, "BCSR", sparse.BCOO).from_scipy_sparse(matrix)
    return lambda a, x: a @ x, [matrix, drawn((side,), "f8")]


PROGRAMS = {f.__name__: f for f in (vorticity_grad, quantum_circuit, stencil_cg, sparse_product)}


def program(name: str, framework: str, xp):
    """Return the function that a name stands for, and its arguments."""
    if name in PROGRAMS:
        return PROGRAMS[name](framework, xp)
    kind, sizes, dtype = name.split(",")
    transform = getattr(scipy.fft if framework == "scipy" else xp.fft, kind)
    options = {"workers": len(os.sched_getaffinity(0))} if framework == "scipy" else {}
    return partial(transform, **options), [drawn(tuple(map(int, sizes.split("x"))), dtype)]


class ScientificTrial(Trial):
    def start(self, case: Case, checked: bool = True) -> tuple[float, list[np.ndarray]]:
        if self.framework == "scipy":
            run = repeated(*program(case.workload, "scipy", np))
        else:
            ops = frameworks.load(self.framework, "cpu", None)
            function, inputs = program(case.workload, self.framework, ops.np)
            arrays = [ops.array(x) if isinstance(x, np.ndarray) else x for x in inputs]
            run = ops.compile_function(Function(function, inputs), arrays)

        def timer(calls: int) -> float:
            start = time.perf_counter()
            run(calls)
            return time.perf_counter() - start

        self.timers = {case: timer}
        result = np.asarray(run(1)[0]).ravel()
        return math.nan, [result.view(result.real.dtype)]


def measure(workers: Workers, rounds: int, seconds: float, name: str) -> report.Row:
    case, row = Case(name, 0), {framework: Measurement() for framework in FRAMEWORKS}
    for framework, result in row.items():
        with noting_failure(result):
            _, result.values = workers[framework].start(case)
    check_agreement(row)
    take_turns([(partial(workers[x].time, case), row[x]) for x in row], rounds, seconds)
    return row


def table() -> report.Table:
    ours, *peers = (
        figure(title, name, lambda result: 1e6 * result.call) for name, title in FRAMEWORKS.items()
    )
    return report.Table("A call, µs", [ours, *peers, ratio("Fastest peer ÷ tracer", peers, ours)])


def main() -> int:
    parser = command.parser_of("benchmarks.scientific", __doc__, {})
    parser.add_argument("names", nargs="*", help="programs or transforms (default: a set of each)")
    command.add_turns(parser, rounds=7, seconds=0.05)
    options = parser.parse_args()
    groups = {"chosen": options.names} if options.names else GROUPS
    with closing(
        Workers(partial(Worker, trial="benchmarks.scientific:ScientificTrial"))
    ) as workers:
        measured = partial(measure, workers, options.rounds, options.seconds)
        rows = command.tabulate(table(), groups, measured)
    return report.exit_status(rows.values())


if __name__ == "__main__":
    sys.exit(main())
