"""The main table as LaTeX and as Markdown. Users' names stay text in both."""

import html
import re
from collections.abc import Callable

from rematlab.results.forms import signed
from rematlab.results.paper_table import ABOUT, FRONT, UNKNOWN, Line, PaperTable

# A longer table does not fit on a page with its caption, so it is set to break across pages.
MAX_FLOAT_ROWS = 40

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    # At the start of a row, these would be taken for options of the command before it.
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "−": "$-$",
        ABOUT: r"$\approx$",
        FRONT: r"$^\dagger$",
        UNKNOWN: "--",
    }
)
# Within a word, an underscore is not markup.
_MARKDOWN = re.compile(r"[\\`*|~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])")


def _latex_text(text: str) -> str:
    # Hyphens in a row would be set as one dash.
    pieces = re.split(r"(?<=-)(?=-)", " ".join(text.split()))
    return "{}".join(piece.translate(_LATEX) for piece in pieces)


def _markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))


def _cells(line: Line, is_first: bool, text: Callable[[str], str], bold: str) -> list[str]:
    """A scenario is named on its first line alone."""
    policy = text(line.policy + FRONT * line.is_on_front)
    labels = [text(label) if is_first else "" for label in line.labels]
    return [*labels, bold % policy if line.is_chosen else policy, *map(text, line.figures)]


def latex(table: PaperTable) -> str:
    """A float to `\\input`, or a longtable if it is too long for one."""

    def row(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    def lines(group: list[Line]) -> str:
        return "\n".join(
            row(_cells(line, not at, _latex_text, r"\textbf{%s}")) for at, line in enumerate(group)
        )

    labels = [*table.labels, "Policy"]
    units = [_latex_text(f"({unit})") if unit else "" for _, unit in table.figures]
    names = row(labels + [name for name, _ in table.figures])
    head = [r"\toprule", names, row([""] * len(labels) + units), r"\midrule"]
    body = ["\n\\addlinespace\n".join(map(lines, table.groups)), r"\bottomrule"]
    columns = "{@{}lrl" + "r" * len(table.figures) + "@{}}"
    caption = f"\\caption{{{_latex_text(table.caption)}}}\\label{{tab:rematlab}}"
    size = r"\small\setlength{\tabcolsep}{4pt}"
    if sum(map(len, table.groups)) <= MAX_FLOAT_ROWS:
        parts = [r"% Needs \usepackage{booktabs}.", r"\begin{table*}", r"\centering", caption]
        parts += [r"\smallskip" + size]
        parts += [r"\begin{tabular}" + columns, *head, *body, r"\end{tabular}", r"\end{table*}"]
    else:
        parts = [
            r"% Needs \usepackage{booktabs,longtable}, and a page with one column.",
            "{" + size,
        ]
        parts += [r"\begin{longtable}" + columns, caption + r" \\", *head, r"\endfirsthead"]
        parts += [*head, r"\endhead", *body, r"\end{longtable}}"]
    return signed("\n".join(parts) + "\n", "% {}")


def markdown(table: PaperTable) -> str:
    """A table as GitHub reads it, under its caption."""
    headings = [f"{name} ({unit})" if unit else name for name, unit in table.figures]
    rows = [[*table.labels, "Policy", *headings], ["---", "--:", "---", *["--:"] * len(headings)]]
    rows += [
        _cells(line, not at, _markdown_text, "**%s**")
        for group in table.groups
        for at, line in enumerate(group)
    ]
    lines = (f"| {' | '.join(cells)} |\n" for cells in rows)
    return signed(f"{_markdown_text(table.caption)}\n\n{''.join(lines)}\n", "<!-- {} -->")
