"""Measures one cell from its JSON file, without Snakemake."""

import argparse
import sys
from pathlib import Path

from rematlab.measure.shared_workers import supervise
from rematlab.measure.stage_table import measured_records, tasks_of
from rematlab.measure.supervisor import Job
from rematlab.results import files
from rematlab.results.cell_row import CellFiles
from rematlab.results.collect import check_tables, collect
from rematlab.results.ownership import check_folder
from rematlab.results.store import read_rows
from rematlab.runtime.files import write_text
from rematlab.spec.cell import Cell
from rematlab.spec.config import Options
from rematlab.spec.errors import InputError


def measure_cell(cell: Cell, options: Options) -> None:
    """Run every stage, and write the three tables to `options.output`."""
    output = Path(options.output)
    folder = output / files.CELLS / "cell"
    if folder.exists():
        raise InputError(f"{output}: already holds a cell. Name a new folder")
    check_tables(output)
    check_folder(folder)
    check_folder(output / files.STATE)
    write_text(folder / files.CELL_FILE, cell.to_json())
    tasks = tasks_of(options.measure, options.rounds, {})
    job = Job(output / files.STATE / "cache", options.timeout_s, compile_only=not options.measure)
    for task in tasks.values():
        if task.stage.applies_to(cell):
            for news in supervise(task, [folder], job):
                if news.error:
                    raise news.error
                print(news.line)
    collect([CellFiles(folder, *measured_records(tasks))], output)


def main() -> None:
    """Exits 1 if the cell is `wrong`, and 2 on bad input."""
    parser = argparse.ArgumentParser("python -m rematlab.measure", description=__doc__)
    parser.add_argument("cell", help="a cell.json, as in any results/cells/*/")
    parser.add_argument("-o", "--output", required=True, help="a new results folder")
    parser.add_argument("--rounds", default=Options().rounds)
    parser.add_argument("--compile-only", dest="measure", action="store_false")
    arguments = vars(parser.parse_args())
    try:
        measure_cell(Cell.read(arguments.pop("cell")), Options.parse(arguments))
    except InputError as error:
        parser.exit(2, f"{error}\n")
    sys.exit(read_rows(Path(arguments["output"]) / "summary.parquet")[0]["status"] == "wrong")


if __name__ == "__main__":
    main()
