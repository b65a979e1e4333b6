"""Where a run stands, and the files that record it: the checkpoint, the best model and the log."""

import csv
import functools
import itertools
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tracer.jit.placement import device_get
from tracer.saving import CheckpointError, load, save
from tracer.train.data import Examples
from tracer.train.history import File, History

Layout = dict[str, Any]
"""A layout holds what must not change if a run is to go on as it would have."""


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A result is the state of a run after some whole number of steps."""

    model: Any
    optimizer_state: Any
    best_model: Any
    """This is the model after the epoch of least validation loss, or else of least loss."""
    history: History
    key: Any
    totals: Any
    """These are the loss and the metrics, summed over the examples of an unfinished epoch."""
    best_epoch: int = 0
    """Epochs count from 1."""
    steps: int = 0

    @property
    def epochs(self) -> int:
        """Count the epochs that are finished."""
        return len(self.history.rows)

    def __repr__(self) -> str:
        return f"Result(epochs={self.epochs}, steps={self.steps}, best_epoch={self.best_epoch})"


class DivergenceError(FloatingPointError):
    """A loss or an array of the model has become NaN or infinite."""

    step: int
    """It happened at this step, counted from 1 over the whole run."""
    result: Result
    """This is the run as it last stood with a finite model."""

    @property
    def model(self) -> Any:
        return self.result.model

    @property
    def history(self) -> History:
        return self.result.history


@dataclass
class Files:
    """This reads and writes the files that a run was given."""

    layout: Layout
    data: Examples
    held_out: Examples | None
    save_best: Path | None = None
    log: Path | None = None
    checkpoint: Path | None = None

    @functools.cached_property
    def fingerprints(self) -> Layout:
        """Describe the data once in a run, and only if a checkpoint is read or written."""
        held_out = self.held_out and self.held_out.fingerprint()
        return {"training data": self.data.fingerprint(), "validation data": held_out}

    def resumed(self, start: Result, check_data: bool) -> Result:
        """Return the run that the checkpoint holds, or `start` if there is no such file."""
        if (path := self.checkpoint) is None or not path.exists():
            return start
        stored = device_get(load(path))
        if not {"layout", "history"} <= stored.keys():
            raise CheckpointError(
                f"{path} is not a checkpoint of `fit`.\n"
                "To start from a saved model, pass `tracer.load(path, model)` as the model."
            )
        earlier = json.loads(stored["layout"].tobytes())
        for name, value in (self.layout | self.fingerprints if check_data else self.layout).items():
            if earlier.get(name, value) != value:  # Format 1 records neither the loss nor the data.
                raise CheckpointError(
                    f"{path} is of a run whose {name} was {earlier[name]}, and is now {value}.\n"
                    "Resume with the same arguments, or start afresh without `resume`. To start "
                    "from the saved model, take it from the first call with "
                    "`epochs=0, resume=True`."
                )
        arrays = load(path, vars(start) | {x: stored[x] for x in ("history", "layout")})
        del arrays["layout"]
        arrays["history"] = History(start.history.names, arrays["history"].tolist())
        return Result(**arrays)

    def _save(self, path: Path, result: Result) -> None:
        history = np.reshape(result.history.rows, (result.epochs, len(result.history)))
        layout = np.frombuffer(json.dumps(self.layout | self.fingerprints).encode(), np.uint8)
        save(path, vars(result) | {"history": history, "layout": layout})

    def begin(self, result: Result) -> None:
        """Rewrite the best model and the log, which a kill may have left an epoch too far on."""
        if self.save_best and result.epochs:
            save(self.save_best, result.best_model)
        if self.log:
            _write_log(self.log, result.history, first=0)

    def add_epoch(self, result: Result) -> None:
        if self.save_best and result.best_epoch == result.epochs:
            save(self.save_best, result.best_model)
        if self.log:
            _write_log(self.log, result.history, first=result.epochs - 1)
        if self.checkpoint:
            self._save(self.checkpoint, result)

    def rescue(self, result: Result) -> str:
        """Keep an interrupted run, even if the process then ends, and say where it is."""
        note = (
            f"`fit` stopped after step {result.steps:,}. The model is this exception's "
            "`result.model`: at a prompt, `sys.last_value.result.model`.\n"
        )
        try:
            path = self.checkpoint or _new_temporary_file()
            self._save(path, result)
        except (OSError, KeyboardInterrupt) as error:
            return f"{note}The run could not be saved: {str(error) or 'Ctrl-C came again.'}"
        return f"{note}The run is saved. To go on, add `checkpoint={str(path)!r}, resume=True`."


def _new_temporary_file() -> Path:
    descriptor, name = tempfile.mkstemp(".safetensors", "tracer-fit-")
    os.close(descriptor)
    return Path(name)


def _write_log(path: Path, history: History, first: int) -> None:
    """Write the rows from `first` on, after those that the file has before it."""
    with path.open("a" if first else "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        if not first:
            # A spreadsheet would take the other names for formulas, numbers or dates.
            writer.writerow(["epoch", *(x if x[:1].isalpha() else f"'{x}" for x in history)])
        writer.writerows([n, *row] for n, row in enumerate(history.rows[first:], first + 1))


def checked_paths(**files: File | None) -> dict[str, Path]:
    """Return the files' paths, if each can be written and none would overwrite another."""
    found = {name: _path(name, file) for name, file in files.items() if file is not None}
    for (name, path), (other, twin) in itertools.combinations(found.items(), 2):
        if path == twin:
            raise ValueError(f"`{name}` and `{other}` need a file each, but both are {path}.")
    return found


def _path(name: str, file: File) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"`{name}` must be the path of a file, got {file!r:.60}.")
    path = Path(file).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"`{name}` is in the folder {path.parent}, which does not exist.")
    if path.is_dir():
        raise IsADirectoryError(f"`{name}` must be the path of a file, but {path} is a folder.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"`{name}` is {path}, which may not be written.")
    return path
