"""The progress bar."""

import importlib
import sys
from typing import Any, Self

from tracer.train.results import Result


class Bar:
    """One bar for all the steps of a run, with the last epoch's scores beside it."""

    def __init__(self, result: Result, epochs: int, batches: int, is_shown: bool | None) -> None:
        self.epochs, self.bar = epochs, None
        if is_shown is None:
            is_shown = sys.stderr is not None and sys.stderr.isatty()
        if is_shown:
            self.bar = importlib.import_module("tqdm").tqdm(
                desc=self._title(result),
                total=max(epochs * batches, result.steps),
                initial=result.steps,
                bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
                dynamic_ncols=True,
                miniters=1,
            )

    def _title(self, result: Result) -> str:
        return f"{result.epochs}/{self.epochs} epochs"

    def show(self, result: Result) -> None:
        if self.bar is None:
            return
        self.bar.set_description_str(self._title(result), refresh=False)
        if result.epochs:
            self.bar.set_postfix_str(_scores(result), refresh=False)
        self.bar.update(result.steps - self.bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self.bar is not None:
            self.bar.close()


def _scores(result: Result) -> str:
    """Those of validation if there are any, since a line has no room for both."""
    scores = dict(zip(result.history, result.history.rows[-1], strict=True))
    prefix = "validation_" if "validation_loss" in scores else ""
    shown = [name for name in scores if name.startswith(prefix) and name != "rate"]
    text = ", ".join(f"{name.removeprefix(prefix)} {scores[name]:#.4g}" for name in shown)
    return prefix.replace("_", " ") + text
