"""Text to tokens and back: as bytes, or through a Hugging Face tokenizer."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rematlab.loop import pieces
from rematlab.spec.errors import InputError, quote
from rematlab.spec.hub import is_hub_model, model_file, read_json
from rematlab.spec.training import BYTES

_END_WORDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "[SEP]")
# Short texts are tokenized together, on all cores, up to this many characters or texts.
_BATCH_CHARACTERS, _BATCH_TEXTS = 2**20, 2**12


def _stated_ends(config: Path) -> list[object]:
    """The `eos_token_id` of a model's config, if there is that file."""
    stated = read_json(config).get("eos_token_id") if config.is_file() else None
    return stated if isinstance(stated, list) else [stated]


def _whole_characters(text: str) -> str:
    """JSON can hold half of a surrogate pair, which becomes a question mark."""
    return text if text.isascii() else text.encode(errors="replace").decode()


class Tokenizer:
    """`end` parts documents, and starts and ends a target. For bytes it is 256.

    Attributes:
        size: One more than the largest id.
        dtype: Of the arrays that it gives.
        saved: What `Tokenizer(**saved)` needs to make this one again.
    """

    def __init__(self, definition: str | None = None, end: int = 256) -> None:
        self.saved, self.end = {"definition": definition, "end": end}, end
        self._inner: Any = None
        if definition:
            import tokenizers

            self._inner = tokenizers.Tokenizer.from_str(definition)
            self._inner.no_truncation()
            self._inner.no_padding()
        self.size = max([end, *(self._inner.get_vocab().values() if definition else ())]) + 1
        self.dtype = np.dtype(np.int32 if definition else np.uint8)
        self.mask = (definition and self._inner.token_to_id("[MASK]")) or end

    @classmethod
    def named(cls, name: str, folder: Path) -> "Tokenizer":
        """`bytes`, `hf:NAME` or `hf:NAME@REVISION`."""
        if name.strip().lower() == BYTES:
            return cls()
        if not is_hub_model(name):
            raise InputError(f"{quote(name)} is no tokenizer. Write bytes or hf:NAME")
        path = model_file(name, folder, "tokenizer.json")
        try:
            made = cls(path.read_text(encoding="utf-8-sig") or "{}")
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{path}: not a tokenizer: {error}") from None
        beside = path.with_name("config.json")
        try:
            config = model_file(name, folder, "config.json")
        except InputError:  # A repository may hold a tokenizer alone.
            config = beside
        words = [made._inner.token_to_id(word) for word in _END_WORDS]
        ends = [*_stated_ends(config), *words, *_stated_ends(beside)]
        if (end := next((t for t in ends if isinstance(t, int) and t >= 0), None)) is None:
            raise InputError(
                f"{path}: has no end token. Put eos_token_id in a config.json beside it"
            )
        return cls(made.saved["definition"], end)  # type: ignore[arg-type]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's tokens, with no special ones added."""
        if self._inner is None:
            return [np.frombuffer(text.encode(errors="replace"), self.dtype) for text in texts]
        return [np.array(ids, self.dtype) for ids in self._ids(texts)]

    def stream(self, texts: Iterable[str | Iterator[str]]) -> Iterator[Iterable[np.ndarray]]:
        """As `encode`, in little memory. A text may come in parts, and so do its tokens."""
        batch: list[str] = []
        characters = 0
        for text in texts:
            parts = iter([text]) if isinstance(text, str) else text
            start = list(itertools.islice(parts, 2))
            is_long = len(start) > 1 or sum(map(len, start)) > pieces.PIECE
            if not is_long:
                batch.append("".join(start))
                characters += len(batch[-1])
            if is_long or characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_TEXTS:
                yield from ([tokens] for tokens in self.encode(batch))
                batch, characters = [], 0
            if is_long:
                yield self._of_long(itertools.chain(start, parts))
        yield from ([tokens] for tokens in self.encode(batch))

    def _of_long(self, parts: Iterator[str]) -> Iterator[np.ndarray]:
        if self._inner is None:
            return (self.encode([part])[0] for part in parts)
        found = pieces.in_pieces(parts, lambda text: self._ids([text])[0], self._may_cut)
        return (np.array(ids, self.dtype) for ids in found)

    def _may_cut(self, text: str, count: int) -> bool:
        # Tokens are BPE's encoding of a word if every two neighbours are that of their own text.
        # Other models weigh a word as a whole, so they are cut only between two of their words.
        if type(self._inner.model).__name__ == "BPE":
            return True
        words = self._inner.encode(_whole_characters(text), add_special_tokens=False).word_ids
        return count < len(words) and words[count - 1] != words[count]

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        whole = list(map(_whole_characters, texts))
        return [one.ids for one in self._inner.encode_batch_fast(whole, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens."""
        if self._inner is None:
            return bytes(token for token in tokens if token < 256).decode(errors="replace")
        return self._inner.decode(list(tokens), skip_special_tokens=False)
