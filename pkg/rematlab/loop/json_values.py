"""Reads the values of a JSON file one at a time, so that no long array is held whole.

The parser is Python's own. ijson would refuse the NaN that Python writes for a missing number, and
turn half of a surrogate pair into "?" without a word.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator

from rematlab.spec.errors import InputError

_SEPARATOR = re.compile(r"[\s,]+")
# A number, a word or an escape that the end of a block cuts short starts within this of it.
_NEAR_END = 16


def _invalid(line: int, cause: object) -> InputError:
    return InputError(f"line {line}: not valid JSON: {cause}. Correct the file")


def json_values(blocks: Iterable[str]) -> Iterator[tuple[int, object]]:
    """Each value of a text, with its first line. An array at the top gives its items."""
    decode, text, line, in_array, wanted = json.JSONDecoder().raw_decode, "", 1, False, 0
    for block in itertools.chain(blocks, [""]):
        text += block
        # A long value is tried again only once the text has doubled, or the file has ended.
        if block and len(text) < wanted:
            continue
        at, sure_end = 0, len(text) - (_NEAR_END if block else 0)
        while at < len(text):
            if separator := _SEPARATOR.match(text, at):
                end = separator.end()
            elif text[at] == ("]" if in_array else "["):
                in_array, end = not in_array, at + 1
            else:
                try:
                    value, end = decode(text, at)
                except json.JSONDecodeError as error:
                    if error.pos > sure_end or (block and error.msg.startswith("Unterminated")):
                        break
                    raise _invalid(line + text.count("\n", at, error.pos), error.msg) from None
                except (ValueError, RecursionError) as error:
                    raise _invalid(line, error) from None
                if end > sure_end:
                    break
                yield line, value
            line, at = line + text.count("\n", at, end), end
        text, wanted = text[at:], 2 * (len(text) - at)
    if in_array:
        raise _invalid(line, "Expecting ']'")
