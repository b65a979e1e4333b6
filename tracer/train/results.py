"""Where a run stands: what `fit` gives, and all that a checkpoint holds."""

from dataclasses import dataclass
from typing import Any

from tracer.train.history import History


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A run after some whole number of steps."""

    model: Any
    optimizer_state: Any
    best_model: Any
    """The model after the epoch of least validation loss, or of least loss if there is none."""
    history: History
    key: Any
    totals: Any
    """The loss and the metrics, summed over the examples of an unfinished epoch."""
    best_epoch: int = 0
    """Counted from 1."""
    steps: int = 0

    @property
    def epochs(self) -> int:
        """How many are finished."""
        return len(self.history.rows)

    def __repr__(self) -> str:
        return f"Result(epochs={self.epochs}, steps={self.steps}, best_epoch={self.best_epoch})"


class DivergenceError(FloatingPointError):
    """A loss or an array of the model has become NaN or infinite."""

    step: int
    """The step at which it happened, counted from 1 over the whole run."""
    result: Result
    """The run as it last stood with a finite model."""

    @property
    def model(self) -> Any:
        return self.result.model

    @property
    def history(self) -> History:
        return self.result.history
