"""Reads the values of a JSON file one at a time, so that no long array is held whole."""

import json
import re
from collections.abc import Iterator

from rematlab.spec.errors import InputError

_NOT_SPACE = re.compile(r"[^ \t\r\n]")
# A number, a word or an escape that the end of the text cuts short starts within this of it.
_NEAR_END = 16


class _Scanner:
    """A place in a text that arrives in blocks."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._decoder = blocks, json.JSONDecoder()
        self._text, self._at, self.line = "", 0, 1

    def _read_more(self) -> bool:
        """Doubles the text that is not yet used. Returns False at the file's end."""
        parts, added = [self._text[self._at :]], 0
        while added <= len(parts[0]) and (block := next(self._blocks, "")):
            parts.append(block)
            added += len(block)
        if added:
            self._text, self._at = "".join(parts), 0
        return bool(added)

    def _move_to(self, at: int) -> None:
        self.line += self._text.count("\n", self._at, at)
        self._at = at

    def invalid(self, cause: object) -> InputError:
        """The error for a fault at this place."""
        return InputError(f"line {self.line}: not valid JSON: {cause}. Correct the file")

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        """Passes this character if it comes next."""
        if self.peek() != character:
            return False
        self._at += 1
        return True

    def value(self) -> tuple[int, object]:
        """The next value, with the line that it starts on."""
        self.peek()
        line = self.line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                if (is_open or error.pos > len(self._text) - _NEAR_END) and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self.invalid(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self.invalid(error) from None
            if end <= len(self._text) - _NEAR_END or not self._read_more():
                self._move_to(end)
                return line, value


def json_values(blocks: Iterator[str]) -> Iterator[tuple[int, object]]:
    """Each value of a text, with its line. An array at the top gives its items."""
    scanner = _Scanner(blocks)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.value()
        elif not scanner.take("]"):
            yield scanner.value()
            while scanner.take(","):
                yield scanner.value()
            if not scanner.take("]"):
                raise scanner.invalid("Expecting ',' or ']'")
