"""Reads YAML as people save it, without YAML's guesses about types.

Every scalar but null stays text, and the field that receives it decides what it means. So `1e-4`
and `"2"` are numbers where a number is due, and a policy called `no` or `007` keeps its name.
"""

import codecs
import itertools
import re
from pathlib import Path
from typing import Any, Self

import yaml

from rematlab.spec.errors import InputError, located, quote
from rematlab.spec.paths import is_user_model

MAX_FILE_BYTES = 256 * 1024
MAX_VALUES = 50_000
MAX_DEPTH = 16
NULLS = ("", "~", "null", "none")
# Such as 1,024 or 1,5GiB. Inside brackets, YAML would read two values.
_COMMA_NUMBER = re.compile(r"(?i)[+-]?(\d{1,3}),(?:(\d{3})(?:\.\d+)?|\d+ ?[kmgt]i?b?)")


def read_text(path: Path, limit_bytes: int = MAX_FILE_BYTES) -> str:
    """The text of a UTF-8 or UTF-16 file."""
    with located(path):
        try:
            with path.open("rb") as file:
                data = file.read(limit_bytes + 1)
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror}. Check the path") from None
        if len(data) > limit_bytes:
            raise InputError(f"larger than the limit of {limit_bytes // 1024:,} KiB. Split it")
        return _decode(data)


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML or JSON file."""
    text = read_text(path)
    with located(path):
        return parse_yaml(text)


def parse_yaml(text: str) -> dict[str, Any]:
    """The mapping in YAML text, with lower-case keys but for an own model's arguments."""
    try:
        node = yaml.compose(text.replace("\N{NO-BREAK SPACE}", " "), Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        remedy = ". Indent with spaces" if r"'\t'" in str(error.problem) else ""
        raise InputError(f"{line}not valid YAML: {error.problem}{remedy}") from None
    except yaml.YAMLError as error:
        raise InputError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise InputError(f"nested deeper than the limit of {MAX_DEPTH}") from None
    value = None if node is None else _folded(_Builder().build(node, 0))
    if not isinstance(value, dict | None):
        raise InputError(f"expected lines of `key: value`, not {quote(value)}")
    return value or {}


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: not UTF-8 text. Save the file as UTF-8") from None


class _Key(str):
    """A key as it is written, with its line, and whether `<<` merged it in."""

    line: int
    is_merged: bool

    def __new__(cls, text: str, line: int, is_merged: bool = False) -> Self:
        key = super().__new__(cls, text)
        key.line, key.is_merged = line, is_merged
        return key


def _duplicate(key: str, line: int) -> InputError:
    return InputError(f"line {line}: duplicate key {quote(key)}. Keep one of them")


def _folded(value: object, is_argument: bool = False) -> object:
    """The value with its keys in lower case, except those that go to a user's own function."""
    if isinstance(value, list):
        return [_folded(item, is_argument) for item in value]
    if not isinstance(value, dict):
        return value
    lower = {key.lower(): item for key, item in value.items()}
    is_own_model = is_user_model(lower.get("base", lower.get("name")))
    folded, written = {}, set()
    for key, item in value.items():
        keeps_case = is_argument or (is_own_model and key.lower() not in ("name", "base"))
        name = str(key) if keeps_case else key.lower()
        if name in written:
            raise _duplicate(name, key.line)
        if not key.is_merged:
            written.add(name)
        folded[name] = _folded(item, keeps_case)
    return folded


def _is_one_number(left: str, right: str) -> bool:
    """Whether these digits around a comma make a size, as 16,384 does, and no pair, as 64,512."""
    return right[0] == "0" or (int(left + right) % 512 == 0 and int(right).bit_count() > 1)


def _check_commas(node: yaml.CollectionNode) -> None:
    """Refuse brackets in which a comma may belong to a number. `[64,128,256]` is plainly a list."""
    items = itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
    pairs = [(a, b) for a, b in itertools.pairwise(items) if a.end_mark.line == b.start_mark.line]
    has_spaces = any(b.start_mark.index > a.end_mark.index + 1 for a, b in pairs)
    for a, b in pairs:
        found = _COMMA_NUMBER.fullmatch(a.start_mark.buffer, a.start_mark.index, b.end_mark.index)
        if found and (has_spaces or not found[2] or _is_one_number(found[1], found[2])):
            raise InputError(
                f"line {a.start_mark.line + 1}: {found[0]} is ambiguous. Write one number without "
                "the comma, or two with a space after it"
            )


class _Builder:
    """Turns nodes into values, counting them because aliases can multiply a small file."""

    def __init__(self) -> None:
        self.values = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise InputError(f"more than the limit of {MAX_VALUES:,} values. Split it")
        if depth > MAX_DEPTH:
            raise InputError(f"nested deeper than the limit of {MAX_DEPTH}")
        if isinstance(node, yaml.ScalarNode):
            # `none` is a policy and a mask, so only the field can tell whether it means null.
            is_null = node.style is None and node.value.lower() in ("", "~", "null")
            return None if is_null else node.value
        assert isinstance(node, yaml.CollectionNode)
        if node.flow_style:
            _check_commas(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return self.mapping(node, depth)

    def mapping(self, node: yaml.Node, depth: int) -> dict[_Key, object]:
        own: dict[_Key, object] = {}
        merged: dict[_Key, object] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"line {line}: a key must be a plain word")
            key = _Key(key_node.value.strip(), line)
            value = self.build(value_node, depth + 1)
            if key == "<<":
                for other in reversed(value if isinstance(value, list) else [value]):
                    if not isinstance(other, dict):
                        raise InputError(f"line {line}: `<<` merges mappings, not {quote(other)}")
                    merged |= {_Key(k, line, is_merged=True): v for k, v in other.items()}
            elif key in own:
                raise _duplicate(key, line)
            else:
                own[key] = value
        return {key: value for key, value in merged.items() if key not in own} | own
