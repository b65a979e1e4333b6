"""The most that a machine can do, and so the least time that some work takes on it."""

from bisect import bisect_right
from dataclasses import dataclass

from .programs import Work


@dataclass(frozen=True)
class Machine:
    """Rates are for all the threads together, in operations or bytes a second."""

    name: str
    threads: int
    float32: float
    float64: float
    working_sets: list[int]
    reading: list[float]
    """For each working set."""
    updating: list[float]
    """Likewise, of bytes that are read and written back, which count twice."""

    def arithmetic(self, work: Work) -> float:
        return work.float32 / self.float32 + work.float64 / self.float64

    def traffic(self, work: Work) -> float:
        """At the rates of the next smaller working set. Writing may go on beside reading."""
        index = max(bisect_right(self.working_sets, work.held) - 1, 0)
        reading, updating = self.reading[index], self.updating[index]
        return max(work.read / reading, (work.read + work.written) / max(reading, updating))

    def floor(self, work: Work) -> float:
        return max(self.arithmetic(work), self.traffic(work))

    def __str__(self) -> str:
        sets = [*zip(self.working_sets, self.reading, strict=True)][::-3][::-1]
        rates = ", ".join(f"{rate / 1e9:.0f} in {size / 2**20:g} MiB" for size, rate in sets)
        return (
            f"Measured on {self.threads} threads of {self.name}, whose peak is "
            f"{self.float32 / 1e9:.0f} GFLOP/s in float32 and {self.float64 / 1e9:.0f} in float64."
            f"\nReading, in GB/s: {rates}."
        )
