"""Plain tables for a terminal."""

from collections.abc import Iterable, Sequence

from rematlab.display import Table


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print rows under their headings."""
    print(Table(headings, list(rows)).text())
