"""Stored tables that have fewer columns than this release's, or more."""

import json
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rematlab import InputError, read_summary
from rematlab.cli.compare import compare_folders
from rematlab.cli.report import report_folders
from rematlab.results import schema
from rematlab.results.runs import merged, read_run
from tests.helpers import ROOT

RELEASED = ROOT / "tests/release/v1/results"
SUMMARY = pq.read_table(RELEASED / "summary.parquet")
OPTIONAL = sorted(set(SUMMARY.column_names) - {"model", "policy", "status"})


def stored(folder, table):
    folder.mkdir(exist_ok=True)
    pq.write_table(table, folder / "summary.parquet")
    return folder


@settings(max_examples=15)
@given(st.sets(st.sampled_from(OPTIONAL), min_size=1))
def test_a_column_that_a_file_lacks_is_null_and_the_others_are_as_stored(tmp_path_factory, lacking):
    folder = stored(tmp_path_factory.mktemp("old"), SUMMARY.drop_columns(list(lacking)))
    summary, written = read_summary(folder), pd.read_parquet(folder / "summary.parquet")
    assert list(summary.columns) == list(schema.SUMMARY)
    assert summary[list(lacking)].isna().all(axis=None)
    pd.testing.assert_frame_equal(summary[written.columns], written)


@pytest.mark.parametrize("source", ["tables", "records"])
def test_a_column_added_to_every_table_is_null_in_a_released_run(tmp_path, monkeypatch, source):
    folder = shutil.copytree(RELEASED, tmp_path / "old")
    (folder / "summary.parquet").touch()
    if source == "records":
        (folder / "summary.parquet").unlink()
    for columns in schema.TABLES.values():
        monkeypatch.setitem(columns, "added", schema.Column("int64", "counted", ""))
    for name, table in read_run(folder).items():
        assert table["added"].null_count == len(pq.read_table(RELEASED / f"{name}.parquet")) > 0


def test_older_and_later_runs_are_merged_and_reported(tmp_path):
    old = stored(tmp_path / "old", SUMMARY.drop_columns(["tensor_parallel", "compile_s", "run"]))
    later = stored(tmp_path / "later", SUMMARY.append_column("added", pa.array([7, 8, 9])))
    both = merged([old, later])["summary"]
    assert both["tensor_parallel"].to_pylist() == [None] * 3 + [1] * 3
    assert both["added"].to_pylist() == [None] * 3 + [7, 8, 9]
    report_folders([old, later], tmp_path / "both", None, "png")
    assert list(read_summary(tmp_path / "both")["run"]) == ["old"] * 3 + ["later"] * 3


def test_a_setting_that_the_older_run_lacks_keeps_no_cells_apart(tmp_path, capsys):
    old = stored(tmp_path / "old", SUMMARY.drop_columns(["tensor_parallel", "cpu"]))
    place = SUMMARY.column_names.index("peak_bytes")
    new = stored(tmp_path / "new", SUMMARY.set_column(place, "peak_bytes", pa.array([2**40] * 3)))
    assert compare_folders(old, new, "memory", "3%", as_json=True)
    found = json.loads(capsys.readouterr().out)
    assert [one["environment"] for one in found["changed"]] == [[], [], []]


def test_another_table_is_not_taken_for_an_old_summary(tmp_path):
    shutil.copy(RELEASED / "steps.parquet", tmp_path / "summary.parquet")
    with pytest.raises(InputError, match="lacks the column status"):
        read_summary(tmp_path)
