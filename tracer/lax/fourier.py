"""The Fourier transform, by XLA's conventions."""

import enum
from collections.abc import Sequence

from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.numpy.arguments import require_choice
from tracer.numpy.promotion import ArrayLike

__all__ = ["FftType", "fft"]


class FftType(enum.IntEnum):
    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3


def fft(x: ArrayLike, fft_type: FftType | str, fft_lengths: Sequence[int]) -> Array:
    """Transform as many of the last axes as there are lengths, which are those of the signal."""
    kind = (fft_type if isinstance(fft_type, str) else FftType(fft_type).name).lower()
    require_choice("fft", "fft_type", kind, [name.lower() for name in FftType.__members__])
    result: Array = getattr(tnp.fft, f"{kind}n")(x, fft_lengths)
    return result
