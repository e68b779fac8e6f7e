"""Batches as a pure function of the seed and the step, so that a run resumes exactly."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rematlab.loop import files
from rematlab.loop.tokenizer import Tokenizer
from rematlab.models.samples import MASKED_SHARE
from rematlab.spec.errors import InputError, located
from rematlab.spec.training import DataSet, TrainConfig

Batch = dict[str, np.ndarray]
# Sets take turns in a pattern of this many examples, which is how finely weights are met.
PATTERN = 1000


@dataclass(frozen=True)
class Examples:
    """Some of a set's examples. `make(index, draw)` gives one, seeded by `draw`."""

    indices: range
    make: Callable[[int, int], Batch]


def _padded(tokens: Any, length: int, dtype: Any = np.int32) -> np.ndarray:
    row = np.zeros(length, dtype)
    row[: len(tokens)] = tokens
    return row


def source_of(tokens: np.ndarray, length: int, end: int) -> Batch:
    """An encoder's input."""
    ended = [*tokens, end]
    return {"source": _padded(ended, length), "source_mask": np.arange(length) < len(ended)}


class Data:
    """A run's training sets, mixed by weight, and its evaluation sets.

    Attributes:
        digest: Of every training token.
    """

    def __init__(self, config: TrainConfig, tokenizers: Sequence[Tokenizer]) -> None:
        self._config, self._length = config, config.cell.seq_len or 1
        self._tokenizer, self._source_tokenizer = tokenizers
        self._hash, training = hashlib.sha256(), config.training
        self._sets: list[Examples] = []
        self.eval_sets: dict[str, Examples] = {}
        for index, data in enumerate(training.data):
            with located(f"data[{index}]"):
                whole = self._read(data)
                count = len(whole.indices)
                cut = count - (max(round(training.held_out * count), 1) if training.held_out else 0)
                if cut < 1:
                    raise InputError(
                        "is too short for one example beside the held-out part. Add text"
                    )
            self._sets.append(Examples(range(cut), whole.make))
            prefix = f"{data.name or index}_" if len(training.data) > 1 else ""
            self._add_eval(f"{prefix}held_out", Examples(range(cut, count), whole.make))
        self.digest = self._hash.hexdigest()[:16]
        for index, data in enumerate(training.eval_data):
            with located(f"eval_data[{index}]"):
                self._add_eval(data.name or f"eval_{index}", self._read(data))
        self._order = functools.lru_cache(2 * len(self._sets))(self._shuffled)
        self._pattern, self._places, self._counts = _turns([data.weight for data in training.data])

    def _add_eval(self, name: str, examples: Examples) -> None:
        if name in (*self.eval_sets, "train"):
            raise InputError(f"name: {name} is taken. Choose another")
        if examples.indices:
            self.eval_sets[name] = examples

    def _read(self, data: DataSet) -> Examples:
        examples = (
            self._pairs if getattr(self._config.cell.model, "has_encoder", False) else self._windows
        )(data)
        if not examples.indices:
            raise InputError("holds no text. Check the files")
        return examples

    def _windows(self, data: DataSet) -> Examples:
        """Documents joined by the end token, and cut into pieces of `seq_len`."""
        length, tokenizer = self._length, self._tokenizer
        end = np.array([tokenizer.end], np.uint16 if tokenizer.size <= 2**16 else np.int32)
        encoded = tokenizer.encode(files.documents(data, self._config.folder))
        parts = [
            part for tokens in encoded if len(tokens) for part in (tokens.astype(end.dtype), end)
        ]
        stream = np.concatenate([end, *parts])
        self._hash.update(stream.data)
        is_masked = getattr(self._config.cell.model, "task", "") == "masked_lm"

        def make(index: int, draw: int) -> Batch:
            piece = stream[index * length : (index + 1) * length + 1]
            targets, weights = _padded(piece[1:], length), np.arange(length) < len(piece) - 1
            if not is_masked:
                return {
                    "tokens": _padded(piece[:-1], length),
                    "targets": targets,
                    "weights": weights,
                }
            weights &= np.random.default_rng([index, draw]).random(length) < MASKED_SHARE
            return {
                "tokens": np.where(weights, tokenizer.mask, targets),
                "targets": targets,
                "weights": weights,
            }

        return Examples(range(-(-(len(stream) - 1) // length)), make)

    def _pairs(self, data: DataSet) -> Examples:
        length, end, pairs = (
            self._length,
            self._tokenizer.end,
            files.pairs(data, self._config.folder),
        )
        sources = self._source_tokenizer.encode([source for source, _ in pairs])
        targets = self._tokenizer.encode([target for _, target in pairs])
        longest = max(map(len, sources + targets), default=0) + 1
        if longest > length:
            raise InputError(f"a pair needs {longest} tokens, and seq_len is {length}. Raise it")
        for tokens in sources + targets:
            self._hash.update(tokens.tobytes() + b"\n")

        def make(index: int, _: int) -> Batch:
            target = targets[index]
            return source_of(sources[index], length, self._source_tokenizer.end) | {
                "tokens": _padded([end, *target], length),
                "targets": _padded([*target, end], length),
                "weights": np.arange(length) <= len(target),
            }

        return Examples(range(len(pairs)), make)

    def _shuffled(self, which: int, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self._config.training.seed, which, epoch])
        return random.permutation(len(self._sets[which].indices))

    def train_rows(self, step: int, rows: range) -> list[Batch]:
        """Some rows of a step's global batch. Each epoch of a set uses every example once."""
        examples = []
        for row in rows:
            lap, turn = divmod(step * self._config.cell.batch_size + row, PATTERN)
            which = self._pattern[turn]
            used = lap * self._counts[which] + self._places[turn]
            epoch, place = divmod(used, len(self._sets[which].indices))
            examples.append(self._sets[which].make(int(self._order(which, epoch)[place]), epoch))
        return examples

    def eval_batches(self, name: str) -> int:
        """How many batches an evaluation of this set takes."""
        needed = -(-len(self.eval_sets[name].indices) // self._config.cell.batch_size)
        return min(needed, self._config.training.eval_batches)

    def eval_rows(self, name: str, number: int, rows: range) -> list[Batch]:
        """Examples are spread evenly over the set. Rows past its end have no weight."""
        examples, size = self.eval_sets[name], self._config.cell.batch_size
        total = len(examples.indices)
        count, made = min(total, self.eval_batches(name) * size), []
        for place in (number * size + row for row in rows):
            example = examples.make(examples.indices[min(place, count - 1) * total // count], 0)
            made.append(example | {"weights": example["weights"] & (place < count)})
        return made


def _turns(weights: list[float]) -> tuple[list[int], list[int], list[int]]:
    """For each turn, its set and how many that had before; and each set's total."""
    shares, counts = np.array(weights) / sum(weights), np.zeros(len(weights), int)
    pattern, places = [], []
    for turn in range(PATTERN):
        which = int(np.argmax(shares * (turn + 1) - counts))
        pattern.append(which)
        places.append(int(counts[which]))
        counts[which] += 1
    if not counts.all():
        raise InputError(f"data: a weight is under 1 in {PATTERN} of their sum. Raise it")
    return pattern, places, counts.tolist()
