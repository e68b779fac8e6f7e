"""The sections of a Markdown page that a script writes, between two comments."""

import re
from collections.abc import Iterable, Sequence

_SECTION = re.compile(r"(<!-- generated: (\w+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def names_in(page: str) -> list[str]:
    """The names of a page's generated sections."""
    return [match[2] for match in _SECTION.finditer(page)]


def with_section(page: str, name: str, text: str) -> str:
    """The page, with new text in its section of this name."""

    def replaced(match: re.Match[str]) -> str:
        return f"{match[1]}\n{text.strip()}\n\n{match[4]}" if match[2] == name else match[0]

    return _SECTION.sub(replaced, page)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""

    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])
