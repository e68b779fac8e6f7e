"""Knows rematlab's files by their content, where no ledger lists them.

A name is never enough. Where a user could well make a file of the same form, such as a figure or
a jaxpr, the files beside it must bear it out.
"""

import base64
import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path

import yaml

from rematlab.results import files
from rematlab.results.store import csv_text, read_table
from rematlab.spec.errors import InputError
from rematlab.spec.plan import Plan

_PARQUET = b"PAR1"
# The chunk in which a PNG file states 120 dots an inch.
_PNG_DPI = b"pHYs" + round(120 / 0.0254).to_bytes(4)


def is_remnant(content: bytes) -> bool:
    """Whether this is what a crash leaves: nothing, zeros, or the start of a Parquet file."""
    is_parquet = _PARQUET.startswith(content[:4])
    return not content.strip(b"\0") or (is_parquet and _PARQUET not in content[4:][-4096:])


def _signature(text: str) -> str:
    return f"Written by rematlab, checksum {hashlib.sha256(text.encode()).hexdigest()[:12]}"


def signed(text: str, comment: str) -> str:
    """The text and then a line in the format `comment`, by which it is known until it is edited."""
    return f"{text}{comment.format(_signature(text))}\n"


def _is_signed(path: Path) -> bool:
    *lines, last = path.read_text(encoding="utf-8").splitlines(keepends=True)
    return _signature("".join(lines)) in last


def _is_table(path: Path) -> bool:
    return read_table(path) is not None


def _is_csv(path: Path) -> bool:
    try:
        return path.read_bytes() == csv_text(read_table(path.with_name(files.SUMMARY))).encode()
    except InputError:
        return path.read_bytes().startswith(b"model,policy,devices,devices_per_host,batch_size,")


def _is_page(path: Path) -> bool:
    page = path.read_bytes()
    return b"<title>rematlab report</title>" in page[:400] and page.endswith(b"</body>\n</html>")


def _is_figure(path: Path) -> bool:
    if path.suffix == ".png":
        return _is_png(path)
    # A report draws all of its figures in another format, or none.
    drawn = [png for png in path.parent.glob("*.png") if is_ours(png, "run")]
    others = [png.with_suffix(path.suffix) for png in drawn]
    return path in others and all(b"Matplotlib" in one.read_bytes() for one in others)


def _is_png(path: Path) -> bool:
    png, page = path.read_bytes(), path.parents[1] / files.PAGE
    # A page holds the PNG files that were drawn with it.
    if page.is_file():
        return b"Matplotlib" in png and base64.b64encode(png) in page.read_bytes()
    return b"Matplotlib" in png and _PNG_DPI in png and _is_table(page.with_name(files.SUMMARY))


def _is_plan(path: Path) -> bool:
    return path.read_text(encoding="utf-8") == Plan.read(path).to_yaml()


def _is_found_plan(path: Path) -> bool:
    is_found = re.fullmatch(r"auto( \d+)?", Plan.read(path).name) and _is_plan(path)
    return bool(is_found) and not (path.name == files.PLAN and _is_in_training_run(path))


def _is_frontier_config(path: Path) -> bool:
    text = path.read_text(encoding="utf-8")
    config = yaml.safe_load(text)
    is_unedited = text == yaml.safe_dump(config, allow_unicode=True)
    return is_unedited and config["output"] == "." and "auto_1.yaml" in config["policies"]


def _is_jaxpr(path: Path) -> bool:
    text = path.read_bytes()
    return text.startswith((b"let ", b"{ lambda")) and text.endswith(b"}\n")


def _is_hlo(path: Path) -> bool:
    return path.read_bytes().startswith(b"HloModule jit__train_step")


def _is_tokenizers(path: Path) -> bool:
    text = path.read_text(encoding="utf-8")
    saved = json.loads(text)
    has_keys = all({"definition", "end"} <= one.keys() for one in saved)
    return len(saved) == 2 and has_keys and text == json.dumps(saved)


def _is_found_plans(path: Path) -> bool:
    text = path.read_text(encoding="utf-8")
    found = json.loads(text)
    plans = [Plan.from_dict(plan) for plan in found.values()]
    return text == json.dumps(found) and {plan.name for plan in plans} == {"auto"}


def _is_in_training_run(path: Path) -> bool:
    return _holds(_is_tokenizers, path.with_name(files.TOKENIZERS))


# For each writer, by a pattern of the path. The first that matches decides.
_FORMS: dict[str, dict[str, Callable[[Path], bool]]] = {
    "run": {
        "*.parquet": _is_table,
        files.CSV: _is_csv,
        files.PAGE: _is_page,
        files.LATEX: _is_signed,
        files.MARKDOWN: _is_signed,
        **{f"{files.FIGURES}/*.{suffix}": _is_figure for suffix in files.FIGURE_FORMATS},
        files.PLAN: _is_plan,
        files.JAXPR: lambda path: _is_jaxpr(path) or _is_table(path),
    },
    "plan": {"*": lambda path: _holds(_is_frontier_config, path) or _is_found_plan(path)},
    "train": {
        files.METRICS: _is_table,
        files.TOKENIZERS: _is_tokenizers,
        files.FOUND_PLANS: _is_found_plans,
        files.PLAN: lambda path: _is_in_training_run(path) and _is_plan(path),
        files.JAXPR: lambda path: _is_in_training_run(path) and _is_jaxpr(path),
        files.HLO: lambda path: _is_in_training_run(path) and _is_hlo(path),
    },
}


def _holds(form: Callable[[Path], bool], path: Path) -> bool:
    try:
        return form(path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        return False


def is_ours(path: Path, by: str) -> bool:
    """Whether a file has the form in which `run`, `plan` or `train` writes it."""
    form = next((form for pattern, form in _FORMS[by].items() if path.match(pattern)), None)
    if form is None or (form is _is_figure and not files.FIGURE_NAME.fullmatch(path.stem)):
        return False
    return _holds(lambda path: is_remnant(path.read_bytes()), path) or _holds(form, path)
