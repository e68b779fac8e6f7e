"""A run's metrics, to Parquet and to TensorBoard."""

from pathlib import Path
from typing import Any

from rematlab.results import files, schema
from rematlab.results.ownership import Output
from rematlab.results.store import Row, parquet_bytes, read_rows, to_table
from rematlab.spec.errors import InputError


class Log:
    """Rows up to the step that a run resumes from, and those added since. Only one rank writes."""

    def __init__(self, run: Path, step: int, writes: bool, tensorboard: bool) -> None:
        self._path, self._writes = run / files.METRICS, writes
        earlier = read_rows(self._path) if step and self._path.exists() else []
        self.rows: list[Row] = [row for row in earlier if row["step"] <= step]
        self._board: Any = None
        if tensorboard:
            try:
                from tensorboardX import SummaryWriter
            except ImportError:
                raise InputError("tensorboard: run `pip install 'rematlab[tensorboard]'`") from None
            self._board = writes and SummaryWriter(str(run / "tensorboard"), purge_step=step + 1)

    def add(self, step: int, seconds: float, values: dict[str, float]) -> None:
        """Values by names such as `train/loss`."""
        for metric, value in values.items():
            self.rows.append({"step": step, "seconds": seconds, "metric": metric, "value": value})
            if self._board:
                self._board.add_scalar(metric, value, step)

    def flush(self) -> None:
        """Write everything so far."""
        if self._writes:
            content = parquet_bytes(to_table(self.rows, schema.METRICS))
            Output(self._path.parent, "train").write({files.METRICS: content})
        if self._board:
            self._board.flush()

    def close(self) -> None:
        """Write everything so far, and close TensorBoard's file."""
        self.flush()
        if self._board:
            self._board.close()
