"""The scripts that the workflow's rules run."""

import runpy
import sys

from tests.helpers import ROOT


def test_a_process_that_reads_a_large_runs_records_does_not_join_the_tables_again(monkeypatch):
    """This is how `multiprocessing` imports its parent's script."""
    monkeypatch.setattr(sys, "argv", ["tables.py", "no such folder"])
    found = runpy.run_path(str(ROOT / "workflow/scripts/tables.py"), run_name="__mp_main__")
    assert "tables_of" in found and "tables" not in found
