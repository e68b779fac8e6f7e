"""Holds a data set's tokens in memory of their own size."""

import array
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import DTypeLike

# One array that grows would be copied again and again, and a training process keeps what it frees.
BLOCK = 2**20


class Tokens:
    """A sequence of tokens that grows at its end."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype, self._length = dtype, 0
        self._blocks: list[np.ndarray] = []

    def __len__(self) -> int:
        return self._length

    def extend(self, tokens: np.ndarray) -> None:
        """Append some tokens."""
        while len(tokens):
            used = self._length % BLOCK
            if not used:
                self._blocks.append(np.empty(BLOCK, self._dtype))
            part, tokens = tokens[: BLOCK - used], tokens[BLOCK - used :]
            self._blocks[-1][used : used + len(part)] = part
            self._length += len(part)

    def between(self, start: int, stop: int) -> np.ndarray:
        """The tokens from `start` up to `stop`, or up to the end."""
        stop = min(stop, self._length)
        parts = [
            self._blocks[first // BLOCK][max(start - first, 0) : stop - first]
            for first in range(start - start % BLOCK, stop, BLOCK)
        ]
        return np.concatenate(parts) if parts else np.empty(0, self._dtype)

    def blocks(self) -> Iterator[np.ndarray]:
        """All tokens, a part at a time."""
        return (self.between(start, start + BLOCK) for start in range(0, self._length, BLOCK))


class ByteTokens(Tokens):
    """Bytes of UTF-8 and the end token 256, which is stored as the 255 that UTF-8 never has."""

    def __init__(self) -> None:
        super().__init__(np.uint8)

    def extend(self, tokens: np.ndarray) -> None:
        super().extend(np.minimum(tokens, 255))

    def between(self, start: int, stop: int) -> np.ndarray:
        tokens = super().between(start, stop).astype(np.uint16)
        return tokens + (tokens == 255)


class Texts:
    """The tokens of many texts, each of which can be had by its index."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._tokens, self._ends = Tokens(dtype), array.array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self._tokens.between(self._ends[index], self._ends[index + 1])

    def add(self, parts: Iterable[np.ndarray]) -> int:
        """Append one text, and return how many tokens it has."""
        for tokens in parts:
            self._tokens.extend(tokens)
        self._ends.append(len(self._tokens))
        return self._ends[-1] - self._ends[-2]
