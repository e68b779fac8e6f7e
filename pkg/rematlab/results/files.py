"""Where things are in a results folder, and how a file gets there whole or not at all."""

import json
import re
from pathlib import Path

from rematlab.results import schema
from rematlab.spec.cell import Cell
from rematlab.spec.errors import InputError
from rematlab.spec.plan import Plan

CELLS = "cells"
ARCHIVE = "archive"
STATE = ".rematlab"
FIGURES = "figures"
FILTERED = "filtered"

SUMMARY = "summary.parquet"
CSV = "summary.csv"
LATEX = "table.tex"
MARKDOWN = "table.md"
TABLES = (*(f"{name}.parquet" for name in schema.TABLES), CSV)
PAGE = "report.html"
SCOREBOARD = "scoreboard"
SCOREBOARD_FILES = ("scores.parquet", "scoreboard.png")
FIGURE_FORMATS = ("png", "svg", "pdf")
# The most files that one figure is split into.
MAX_PAGES = 9
# A figure's file, without its suffix.
FIGURE_NAME = re.compile(
    "(scaling|fits|frontier|pareto|memory_parts|timeline|modules|overhead|cost|time_parts"
    f"|growth_({'|'.join(schema.SUMMARY)}))(_[2-{MAX_PAGES}])?|predicted_memory|convergence"
)

MANIFEST = "manifest.json"
# In STATE from a run's start until its tables are written. Their dates cannot tell, since Snakemake
# puts the old ones back after a failure.
TABLES_PENDING = "tables-pending"
CELL_FILE = "cell.json"
# For the policy auto: the search's record, and what it found.
PLANNED = "plan.parquet"
PLAN = "plan.yaml"
COMPILED = "compile.parquet"
# In place of all other records, under `compile: false`.
ESTIMATED = "estimate.parquet"
RESIDUALS = "residuals.parquet"
TIMELINE = "timeline.parquet"
METRICS = "metrics.parquet"
TOKENIZERS = "tokenizers.json"
CONVERGENCE = "convergence.parquet"
JAXPR = "jaxpr.txt"
HLO = "hlo.txt"
# What the planner found for a training run, in each setting.
FOUND_PLANS = "auto.json"
# Holds the time limit that a cell ran into, or another word for a fault that may pass.
INTERRUPTED = "interrupted"


def read_cell(folder: Path) -> Cell:
    """The cell of a folder, under the planner's plan and layout once there are any."""
    return as_planned(asked_cell(folder), folder)


def as_planned(cell: Cell, folder: Path) -> Cell:
    """What `asked_cell` gave, under the planner's plan and layout once there are any."""
    return cell.under(Plan.read(folder / PLAN)) if (folder / PLAN).exists() else cell


def asked_cell(folder: Path) -> Cell:
    """The cell of a folder as the config has it, with any `auto`."""
    try:
        # A run wrote this file, and has very many: the YAML parser is too slow.
        cell = Cell.from_dict(json.loads((folder / CELL_FILE).read_bytes()))
    except (OSError, ValueError, InputError):
        cell = Cell.read(folder / CELL_FILE)
    return cell
