"""The main table as LaTeX and as Markdown."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from rematlab.results import files, markup
from rematlab.results.answer import answers
from rematlab.results.ownership import Output
from rematlab.results.paper_table import Line, PaperTable, paper_table
from tests.helpers import cell, frame, made_up_row, raced


def table_of(rows):
    summary = frame(rows)
    return paper_table(summary, answers(summary))


def named(name, count=1):
    return PaperTable(
        ["Model", "Devices"], [], [[Line([name, "1"], name, False, False, [])]] * count, ""
    )


RACED = [
    made_up_row(cell(policy="none"), 90, [0.1, 0.1], **raced(1, 0)),
    made_up_row(cell(policy="full"), 50, [0.1, 0.144], **raced(1.2, 0.01)),
    made_up_row(cell(policy="sqrt"), 900, [], status="oom", estimated_step_s=1),
]


def test_the_table_marks_the_advice_and_gives_no_time_for_what_does_not_fit():
    lines = markup.markdown(table_of(RACED)).splitlines()
    assert "from the compiler. Times are measured." in lines[0]
    assert lines[2] == (
        "| Model | Devices | Policy | Memory (MiB) | Step time (ms) | Extra time (%) "
        "| Extra FLOPs (%) |"
    )
    assert lines[4:7] == [
        "| dummy | 1 | **none** | 90.0 | 100 [100, 100] | baseline | +0 |",
        "|  |  | full† | 50.0 | 120 [unknown] | +20 [+19, +21] | +33 |",
        "|  |  | sqrt | 900 | does not fit | – | +33 |",
    ]


def test_estimates_among_other_figures_are_marked():
    guess = {"peak_bytes": None, "estimated_peak_bytes": 2**31, "estimated_step_s": 2}
    table = table_of([RACED[0], made_up_row(cell(devices=2), 1, [], **guess)])
    assert table.groups[1][0].figures[:2] == ["≈2.00", "≈2.00"]
    assert table.caption.count("estimated where marked ≈") == 2


@settings(max_examples=60)
@given(st.text("a1 _*`|\\[]()<>&~!#;", min_size=1, max_size=8).filter(str.strip))
def test_a_markdown_parser_reads_any_name_back_as_text(name):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markup.markdown(named(name)))
    *_, model, _, policy = (token.children for token in tokens if token.type == "inline")
    for parts in (model, policy):
        assert [(part.type, part.content) for part in parts] == [("text", " ".join(name.split()))]


def test_latex_gets_no_command_from_a_name():
    text = markup.latex(named(r"[a_b] 5% & \x{$} --#"))
    assert r"{[}a\_b{]} 5\% \& \textbackslash{}x\{\$\} -{}-\# & 1 & " in text


@pytest.mark.parametrize(("count", "outer"), [(40, "table*"), (41, "longtable")])
def test_a_table_too_long_for_a_page_may_break(count, outer):
    text = markup.latex(named("a", count))
    begun, ended = (re.findall(rf"\\{word}{{(.+?)}}", text) for word in ("begin", "end"))
    assert begun == ended[::-1] and begun[0] == outer


@pytest.mark.parametrize(
    ("name", "write"), [(files.LATEX, markup.latex), (files.MARKDOWN, markup.markdown)]
)
def test_without_a_ledger_a_table_is_ours_until_it_is_edited(tmp_path, name, write):
    text = write(table_of(RACED))
    for content, is_ours in ((text, True), (text.replace("dummy", "Ours"), False), ("a", False)):
        (tmp_path / name).write_text(content, encoding="utf-8")
        assert Output(tmp_path).owns(name) == is_ours
