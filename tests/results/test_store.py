import csv

import pyarrow.parquet as pq
import pytest

from rematlab import InputError, read_summary
from rematlab.results import schema
from rematlab.results.cell_row import CellFiles
from rematlab.results.collect import collect, tables_of
from rematlab.results.store import read_table, to_table, write_rows
from rematlab.runtime.files import replacing
from tests.helpers import ROOT, cell

COMPILED = {"status": "compiled", "device_kind": "NVIDIA H200", "model_flops": 989e12}
CONDITIONS = {
    "timed_at": 1.0,
    "load_1m": 1.0,
    "other_load": 0.0,
    "allocator": "pooled",
    "host": "h",
}


def collected(tmp_path, rounds, check=None, name="full"):
    folder = tmp_path / "cells" / "c"
    write_rows(folder / "compile.parquet", [COMPILED], schema.RECORD)
    write_rows(folder / "check.parquet", [check or {"grad_error": 0.0}], schema.RECORD)
    one = cell(policy={"name": name}, dtype="bfloat16", devices=2)
    (folder / "cell.json").write_text(one.to_json())
    for index, times in enumerate(rounds):
        rows = [times] if isinstance(times, dict) else [CONDITIONS | {"step_s": t} for t in times]
        write_rows(folder / f"{index}.parquet", rows, schema.RECORD)
    collect(
        [CellFiles(folder, "check.parquet", [f"{i}.parquet" for i in range(len(rounds))])], tmp_path
    )
    return read_summary(tmp_path).iloc[0]


def test_a_cells_time_comes_from_its_processes_medians(tmp_path):
    row = collected(tmp_path, [[1, 1, 50], [4, 4, 4]])
    assert (row["step_s"], row["tokens_per_s"], row["mfu"]) == pytest.approx((2, 8 * 256 / 2, 0.25))
    assert "noisy" in row["warnings"]
    assert read_table(tmp_path / "steps.parquet")["step_s"].to_pylist() == [1, 1, 50, 4, 4, 4]


def test_a_failed_round_leaves_no_time(tmp_path):
    row = collected(tmp_path, [[1, 1], {"status": "timeout", "reason": "late"}, [1, 1]])
    assert (row["status"], row["reason"]) == ("timeout", "late")
    assert row[["step_s", "tokens_per_s"]].isna().all()


def test_replaced_tables_are_archived(tmp_path):
    collected(tmp_path, [[1]])
    collected(tmp_path, [[2]])
    (archived,) = (tmp_path / "archive").iterdir()
    assert (read_summary(archived)["step_s"][0], read_summary(tmp_path)["step_s"][0]) == (1, 2)


def test_a_name_is_no_formula_in_the_csv_and_is_intact_in_the_parquet(tmp_path):
    assert collected(tmp_path, [], name='=1+1,"x"')["policy"] == '=1+1,"x"'
    with (tmp_path / "summary.csv").open() as file:
        assert next(csv.DictReader(file))["policy"] == '\'=1+1,"x"'


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError), replacing(tmp_path / "a") as scratch:
        scratch.write_text("half")
        raise OSError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("metadata", "message"), [({}, "no rematlab schema"), ({schema.VERSION_KEY: "2"}, "newer")]
)
def test_a_foreign_or_newer_file_is_refused(tmp_path, metadata, message):
    table = to_table([], schema.SUMMARY).replace_schema_metadata(metadata)
    pq.write_table(table, tmp_path / "summary.parquet")
    with pytest.raises(InputError, match=message):
        read_summary(tmp_path)


def test_a_truncated_file_is_refused(tmp_path):
    collected(tmp_path, [])
    path = tmp_path / "summary.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="unreadable"):
        read_summary(tmp_path)


def test_the_stored_reference_run_still_opens():
    summary = read_summary(ROOT / "results" / "reference")
    steps = read_table(ROOT / "results" / "reference" / "steps.parquet")
    assert set(steps["cell"].to_pylist()) == set(summary["cell"][summary["status"] == "ok"])


def test_rounds_on_other_hardware_are_not_averaged_in(tmp_path):
    rounds = [
        CONDITIONS | {"step_s": s, "cpu": cpu} for s, cpu in ((9, "old"), (1, "new"), (1, "new"))
    ]
    row = collected(tmp_path, rounds)
    assert (row["step_s"], row["rounds"], row["cpu"]) == (1, 2, "new")
    assert "other hardware" in row["warnings"]


def test_a_large_run_gives_the_same_tables_in_parts_and_processes(tmp_path, monkeypatch):
    cells = []
    for n in range(1, 4):
        collected(tmp_path / str(n), [[n], [n, 2 * n]][:n])
        cells.append(
            CellFiles(tmp_path / f"{n}/cells/c", "check.parquet", ["0.parquet", "1.parquet"])
        )
    whole = tables_of(cells)
    assert whole["steps"]["step_s"].to_pylist() == [1, 2, 2, 4, 3, 3, 6]
    assert whole["steps"]["round"].to_pylist() == [1, 1, 2, 2, 1, 2, 2]
    monkeypatch.setattr("rematlab.results.collect.CELLS_PER_PART", 2)
    monkeypatch.setattr("rematlab.results.parallel.MIN_CELLS", 1)
    assert tables_of(cells) == whole


def test_figures_from_another_card_than_the_compilers_are_left_out(tmp_path):
    other = {"device_kind": "NVIDIA L4"}
    check = other | {"measured_peak_bytes": 5, "grad_error": 1e-7}
    row = collected(tmp_path, [CONDITIONS | other | {"step_s": 1}], check)
    assert (row["status"], row["device_kind"]) == ("compiled", "NVIDIA H200")
    assert row[["measured_peak_bytes", "step_s", "mfu"]].isna().all()
    assert row["grad_error"] == 1e-7
    assert "compiled for NVIDIA H200, but run on NVIDIA L4" in row["warnings"]


def test_a_failure_on_another_card_names_it_and_does_not_relabel_the_row(tmp_path):
    check = {"device_kind": "NVIDIA L4", "budget_bytes": 5, "status": "oom", "reason": "full"}
    row = collected(tmp_path, [], check)
    assert (row["device_kind"], row["reason"]) == ("NVIDIA H200", "on NVIDIA L4: full")
    assert row[["budget_bytes"]].isna().all()


def test_a_plan_that_was_chosen_on_another_card_is_a_warning(tmp_path):
    planned = [{"status": "compiled", "device_kind": "NVIDIA L4"}]
    write_rows(tmp_path / "cells/c/plan.parquet", planned, schema.RECORD)
    assert "its plan was chosen on NVIDIA L4" in collected(tmp_path, [])["warnings"]
