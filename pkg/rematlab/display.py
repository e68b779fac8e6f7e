"""A result as text and tables, which a terminal and a notebook show alike."""

import html
import io
import sys
from collections.abc import Sequence
from typing import NamedTuple

PIPE_WIDTH = 130


class Table(NamedTuple):
    """Rows of text under their headings."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        """With long cells folded rather than cut. Users' text is never read as markup."""
        from rich import box, console, table

        columns = (table.Column(heading, overflow="fold") for heading in self.headings)
        drawn = table.Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for row in self.rows:
            drawn.add_row(*row)
        width = console.Console().width if sys.stdout.isatty() else PIPE_WIDTH
        plain = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
        console.Console(file=(out := io.StringIO()), width=width, **plain).print(drawn)  # type: ignore[arg-type]
        return "\n".join(line.rstrip() for line in out.getvalue().splitlines())

    def html(self) -> str:
        """As a `table` element."""

        def line(tag: str, cells: Sequence[str]) -> str:
            inner = (f'<{tag} style="text-align:left">{html.escape(one)}</{tag}>' for one in cells)
            return f"<tr>{''.join(inner)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return f"<table><thead>{line('th', self.headings)}</thead><tbody>{body}</tbody></table>"


Block = str | Table


def as_text(blocks: Sequence[Block]) -> str:
    """With an empty line between blocks."""
    return "\n\n".join(one if isinstance(one, str) else one.text() for one in blocks)


class Shown:
    """A result that prints as its blocks, and is HTML in a notebook."""

    def _blocks(self) -> Sequence[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._blocks())

    def _repr_html_(self) -> str:
        return "\n".join(
            f'<pre style="white-space:pre-wrap">{html.escape(one)}</pre>'
            if isinstance(one, str)
            else one.html()
            for one in self._blocks()
        )
