"""QR, and the eigenvalue and singular value decompositions.

Each works on a column-major copy, and so makes the choices of sign that NumPy makes. A matrix that
is not finite never reaches LAPACK, which might print a complaint or iterate for ever. A workspace
begins with any integers, each of which has a word, the room of two floats at most.
"""

from collections.abc import Callable
from dataclasses import replace

from tracer.core.graph import Type

from ...loop_ir.steps import Job
from ..runtime.jobs import each_item
from .matrices import Builder, job

# LAPACK takes reflections in blocks of at most 64 if it has room: that many vectors, and a table.
_BLOCK = 64
_TABLE = 65 * _BLOCK
# About 0.1 s, which is as long as OpenBLAS's threads may spin afterwards and slow ours.
_LONG_WORK = 3e8


def _job(
    generate: Callable[..., None], a: Type, sizes: list[int], *options: bool, work: float, room: int
) -> Job:
    return job(generate, a, sizes, *options, work=work, workspace=room, is_long=work > _LONG_WORK)


def _room(vectors: int, length: int) -> int:
    return min(vectors, _BLOCK) * length + _TABLE


def qr_job(a: Type, vectors: bool, full: bool) -> Job:
    m, n = a.shape[-2:]
    least = min(m, n)
    kept = m if full else least
    widest = max(n, kept)
    room = _room(least, widest)
    work = (1 + vectors) * (m * widest * (least / 2 + 20) + 1000)
    sizes, workspace = [m, n, least, kept, widest, room], m * widest + least + room
    return _job(_qr, a, sizes, vectors, work=work, room=workspace)


def _qr(k: Builder, vectors: bool) -> None:
    with each_item(k, 6, 2 + vectors) as (m, n, least, kept, widest, room, given, *results, start):
        r, q = k.by_rows(results[0], kept, n), k.by_rows(results[-1], m, kept)
        a = k.by_columns(start, m, n)
        scales = k.by_rows(k.after(k.by_columns(start, m, widest)), 1, least)
        with k.or_nan(r, *[q] * vectors) as is_good:
            k.copy(k.by_rows(given, m, n), a, is_good)
            with k.when(is_good.get()):
                k.succeeds("geqrf", m, n, a, scales.start, k.after(scales), room)
                with r.places() as (row, column):
                    r[row, column] = k.select(row > column, 0, a[row, column])
                if vectors:
                    k.succeeds("orgqr", m, kept, least, a, scales.start, k.after(scales), room)
                    k.copy(a, q)


def eigh_job(a: Type, vectors: bool) -> Job:
    n = a.shape[-1]
    room = 1 + 6 * n + 2 * n * n * vectors + _room(n, n)
    integers = 3 + 5 * n
    work = (1 + 2 * vectors) * n * n * (n / 3 + 60) + 1000
    workspace = n * n + room + 2 * integers
    return _job(_eigh, a, [n, room, integers], vectors, work=work, room=workspace)


def _eigh(k: Builder, vectors: bool) -> None:
    with each_item(k, 3, 2 + vectors) as (n, room, integers, given, *results, start):
        values, v = k.by_rows(results[0], 1, n), k.by_rows(results[-1], n, n)
        a = k.by_columns(k.field(start, integers), n, n)
        with k.or_nan(values, *[v] * vectors) as is_good:
            with k.loop(n) as j:  # Only the lower triangle is read.
                below = replace(a.corner(j, j), shape=(n - j, 1))
                k.copy(k.by_rows(given, n, n).corner(j, j), below, is_good)
            with k.when(is_good.get()):
                space = k.after(a), room, start, integers
                is_good.set(k.succeeds("syevd", "NV"[vectors], "L", n, a, values.start, *space))
                if vectors:
                    k.copy(a, v)


def svd_job(a: Type, vectors: bool, full: bool) -> Job:
    m, n = a.shape[-2:]
    least, most = sorted((m, n))
    left, right = ((m, n) if full else (least, least)) if vectors else (0, 0)
    # What the manual of `gesdd` asks for, and more for blocks.
    room = 4 * least * least * vectors + 10 * least + most
    room += _room(least, max(3 * least, left, right))
    work = (1 + vectors) * m * n * (least + 80) + m * left + n * right + 2000
    workspace = m * n + m * left + right * n + room + 2 * 8 * least
    sizes = [m, n, least, left, right, room]
    return _job(_svd, a, sizes, vectors, full, work=work, room=workspace)


def _svd(k: Builder, vectors: bool, full: bool) -> None:
    with each_item(k, 6, 2 + 2 * vectors) as (m, n, least, left, right, room, given, *rest):
        values, start = k.by_rows(rest[0], 1, least), rest[-1]
        results = [k.by_rows(rest[1], m, left), k.by_rows(rest[2], right, n)] if vectors else []
        a = k.by_columns(k.field(start, 8 * least), m, n)
        u = k.by_columns(k.after(a), m, left)
        vh = k.by_columns(k.after(u), right, n)
        with k.or_nan(values, *results) as is_good:
            k.copy(k.by_rows(given, m, n), a, is_good)
            with k.when(is_good.get()):
                # An unused matrix must still have a positive leading dimension.
                task, outputs = ("A" if full else "S", (u, vh)) if vectors else ("N", (u, u))
                space = k.after(vh), room, start
                is_good.set(k.succeeds("gesdd", task, m, n, a, values.start, *outputs, *space))
                for source, target in zip((u, vh), results, strict=False):
                    k.copy(source, target)
