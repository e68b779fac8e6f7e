"""Batches as a pure function of the seed and the step, so that a run resumes exactly."""

import functools
import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rematlab import ranks
from rematlab.loop.files import Reader
from rematlab.loop.pieces import PIECE
from rematlab.loop.token_store import ByteTokens, Texts, Tokens
from rematlab.loop.tokenizer import Tokenizer
from rematlab.models.samples import MASKED_SHARE
from rematlab.spec.data_files import TEXT, SetFiles, format_of, sets_of
from rematlab.spec.errors import InputError, located
from rematlab.spec.training import TrainConfig
from rematlab.spec.units import count_of

Batch = dict[str, np.ndarray]
# Sets take turns in a pattern of this many examples, which is how finely weights are met.
PATTERN = 1000


@dataclass(frozen=True)
class Examples:
    """Some of a set's examples. `make(index, draw)` gives one, seeded by `draw`."""

    indices: range
    make: Callable[[int, int], Batch]


def _padded(tokens: Any, length: int) -> np.ndarray:
    row = np.zeros(length, np.int32)
    row[: len(tokens)] = tokens
    return row


def source_of(tokens: np.ndarray, length: int, end: int) -> Batch:
    """An encoder's input."""
    ended = [*tokens, end]
    return {"source": _padded(ended, length), "source_mask": np.arange(length) < len(ended)}


def _say_once(line: str) -> None:
    if ranks.is_first():
        print(line, file=sys.stderr)


class Data:
    """A run's training sets, mixed by weight, and its evaluation sets.

    Attributes:
        digest: Of every training token.
        largest_id: Among the tokens of all documents, with the start and end tokens.
    """

    def __init__(
        self,
        config: TrainConfig,
        tokenizers: Sequence[Tokenizer],
        say: Callable[[str], None] = _say_once,
    ) -> None:
        self._config, self._length, self._say = config, config.cell.seq_len or 1, say
        self._tokenizer, self._source_tokenizer = tokenizers
        self._hash, training = hashlib.sha256(), config.training
        self._sets: list[Examples] = []
        self.eval_sets: dict[str, Examples] = {}
        self.largest_id = self._tokenizer.end
        train_files, eval_files = sets_of(config)
        for index, files in enumerate(train_files):
            with located(place := f"data[{index}]"):
                whole = self._read(files, place)
                count = len(whole.indices)
                cut = count - (max(round(training.held_out * count), 1) if training.held_out else 0)
                if cut < 1:
                    raise InputError(
                        "is too short for one example beside the held-out part. Add text"
                    )
            self._sets.append(Examples(range(cut), whole.make))
            prefix = f"{files.data.name or index}_" if len(training.data) > 1 else ""
            self._add_eval(f"{prefix}held_out", Examples(range(cut, count), whole.make))
        self.digest = self._hash.hexdigest()[:16]
        for index, files in enumerate(eval_files):
            with located(place := f"eval_data[{index}]"):
                self._add_eval(files.data.name or f"eval_{index}", self._read(files, place))
        self._order = functools.lru_cache(2 * len(self._sets))(self._shuffled)
        self._pattern, self._places, self._counts = _turns([data.weight for data in training.data])

    def _add_eval(self, name: str, examples: Examples) -> None:
        if name in (*self.eval_sets, "train"):
            raise InputError(f"name: {name} is taken. Choose another")
        if examples.indices:
            self.eval_sets[name] = examples

    def _read(self, files: SetFiles, place: str) -> Examples:
        if files.left_out:
            count, first = count_of(len(files.left_out), "file"), files.left_out[0]
            self._say(f"{place}: left out {count} that another set reads, such as {first}.")
        plain = [path for path in files.paths if format_of(path) == TEXT]
        if files.data.files and 0 < len(plain) < len(files.paths):
            count = count_of(len(plain), "file")
            self._say(f"{place}: reads {count} as plain text beside records, such as {plain[0]}.")
        reader = Reader(files)
        task = getattr(self._config.cell.model, "task", "causal_lm")
        if getattr(self._config.cell.model, "has_encoder", False):
            examples = self._pairs(reader, self._translation)
        elif files.data.files and not files.data.prompt:
            examples = self._windows(reader)
        elif task == "causal_lm":
            examples = self._pairs(reader, self._answering)
        else:
            raise InputError("this model reads plain text. Give only `files`, or use another task")
        if reader.nulls:
            self._say(f"{place}: skipped {count_of(reader.nulls, 'record')} whose text is null.")
        if not examples.indices:
            raise InputError("holds no text. Check the files")
        return examples

    def _joined(self, reader: Reader, opens_with_end: bool) -> Tokens:
        """Each document that has tokens, between the start token and the end token."""
        tokenizer = self._tokenizer
        dtype = np.uint16 if tokenizer.size <= 2**16 else np.int32
        stream = ByteTokens() if tokenizer.dtype == np.uint8 else Tokens(dtype)
        end = np.array([tokenizer.end])
        if opens_with_end:
            stream.extend(end)
        for parts in tokenizer.stream(reader.documents()):
            last = None
            for tokens in filter(len, parts):
                stream.extend(tokenizer.started(tokens) if last is None else tokens)
                last = tokens
            if last is not None and not tokenizer.is_ended(last):
                stream.extend(end)
        return stream

    def _windows(self, reader: Reader) -> Examples:
        """The joined documents, cut into pieces of `seq_len` that each have the start token."""
        length, tokenizer = self._length, self._tokenizer
        is_masked = getattr(self._config.cell.model, "task", "") == "masked_lm"
        opens_with_end = tokenizer.version == 1
        stream = self._joined(reader, opens_with_end)
        for block in stream.blocks():
            self._hash.update(block.data)
            self.largest_id = max(self.largest_id, int(block.max()))
        # Targets are the inputs moved on by one, unless some inputs are masked in their place.
        size = length if is_masked else length + 1
        # Without a start token, a piece begins with the last target of the one before.
        overlap = int(not (tokenizer.start or is_masked))
        first = len(tokenizer.start) + (is_masked and opens_with_end)
        stride = size - len(tokenizer.start) - overlap
        if stride < 1:
            raise InputError(f"seq_len: {length} leaves no room behind the start token. Raise it")

        def make(index: int, draw: int) -> Batch:
            at = first + index * stride
            piece = tokenizer.started(stream.between(at, at + stride + overlap))
            if not is_masked:
                return {
                    "tokens": _padded(piece[:-1], length),
                    "targets": _padded(piece[1:], length),
                    "weights": np.arange(length) < len(piece) - 1,
                }
            targets, weights = _padded(piece, length), np.arange(length) < len(piece)
            weights &= np.random.default_rng([index, draw]).random(length) < MASKED_SHARE
            if tokenizer.version > 1:
                weights &= ~np.isin(targets, [*tokenizer.start, tokenizer.end])
            return {
                "tokens": np.where(weights, tokenizer.mask, targets),
                "targets": targets,
                "weights": weights,
            }

        return Examples(range(-(-(len(stream) - first - overlap) // stride)), make)

    def _check_pair(self, tokens: int) -> None:
        if tokens > self._length:
            raise InputError(
                f"a pair needs {tokens} tokens, and seq_len is {self._length}. Raise it"
            )

    def _together(self, reader: Reader) -> Iterator[tuple[list[np.ndarray], ...]]:
        """Each prompt's tokens and its answer's, as they are in the text that joins the two."""
        for prompt, answer in reader.pairs():
            if len(prompt) + len(answer) > PIECE:
                # Tokenized whole, a text that is far too long could take all of the memory.
                (parts,) = map(list, self._tokenizer.stream([prompt + answer]))
                self._check_pair(sum(map(len, parts)) - 1)
            yield tuple([tokens] for tokens in self._tokenizer.split_pair(prompt, answer))

    def _pairs(
        self, reader: Reader, example: Callable[[np.ndarray, np.ndarray], Batch]
    ) -> Examples:
        has_encoder = getattr(self._config.cell.model, "has_encoder", False)
        source_tokenizer = self._source_tokenizer if has_encoder else self._tokenizer
        sources, targets = Texts(source_tokenizer.dtype), Texts(self._tokenizer.dtype)
        pairs: Iterator[tuple[Iterable[np.ndarray], ...]]
        if has_encoder or self._tokenizer.version == 1:
            left, right = itertools.tee(reader.pairs())
            pairs = zip(
                source_tokenizer.stream(source for source, _ in left),
                self._tokenizer.stream(target for _, target in right),
                strict=True,
            )
        else:
            pairs = self._together(reader)
        longest = 0
        for source, target in pairs:
            first, second = sources.add(source), targets.add(target)
            longest = max(longest, max(first, second) + 1 if has_encoder else (first or 1) + second)
        self._check_pair(longest)
        for texts in (sources, targets):
            for index in range(len(texts)):
                self._hash.update(texts[index].tobytes() + b"\n")
                self.largest_id = max(self.largest_id, int(texts[index].max(initial=0)))
        return Examples(range(len(targets)), lambda i, _: example(sources[i], targets[i]))

    def _translation(self, source: np.ndarray, target: np.ndarray) -> Batch:
        length, end = self._length, self._tokenizer.end
        return source_of(source, length, self._source_tokenizer.end) | {
            "tokens": _padded([end, *target], length),
            "targets": _padded([*target, end], length),
            "weights": np.arange(length) <= len(target),
        }

    def _answering(self, prompt: np.ndarray, answer: np.ndarray) -> Batch:
        """Only the answer and its end token count in the loss."""
        length, end = self._length, self._tokenizer.end
        start = prompt.tolist() or [end]
        whole, places = [*start, *answer, end], np.arange(length)
        return {
            "tokens": _padded(whole[:-1], length),
            "targets": _padded(whole[1:], length),
            "weights": (places >= len(start) - 1) & (places < len(whole) - 1),
        }

    def _shuffled(self, which: int, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self._config.training.seed, which, epoch])
        order = np.arange(len(self._sets[which].indices), dtype=np.uint32)
        random.shuffle(order)
        return order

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
