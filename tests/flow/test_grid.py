import os
import shutil

import pytest

from rematlab import InputError
from rematlab.flow import fingerprint
from rematlab.flow.grid import Grid
from rematlab.flow.needs import WHOLE_HOST, Cluster, Host
from rematlab.flow.repair import prepare
from rematlab.results.store import write_record
from rematlab.spec.config import Options, Source, load_config
from tests.helpers import ROOT, cell, rematlab


def grid_of(**values):
    return Grid(load_config([Source("test", {"models": "mlp", "policies": "full"} | values)]))


def records_of(grid):
    return {(name, grid.records[step]) for name, steps in grid.missing.items() for step in steps}


def new_stages(before, after):
    return sorted(name[:4] for _, name in records_of(after) - records_of(before))


@pytest.mark.parametrize(
    ("change", "stages"),
    [
        ({"timeout_s": 5}, []),
        ({"rounds": 4}, ["time"]),
        ({"dtype": "bfloat16"}, ["chec", "comp", "time", "time", "time"]),
        ({"models": ["mlp", "dummy"]}, ["chec", "comp", "time", "time", "time"]),
    ],
)
def test_a_change_of_config_makes_only_the_affected_files_new(change, stages):
    assert new_stages(grid_of(), grid_of(**change)) == stages


@pytest.mark.parametrize(
    ("path", "stages", "redraws"),
    [
        ("report/pareto.py", 0, True),
        ("spec/catalog.py", 0, False),
        ("measure/gradients.py", 1, False),
        ("measure/timing.py", 3, False),
        ("models/strips.py", 5, False),
        ("analysis/a_new_module.py", 5, False),
        ("cells/estimate/row.py", 5, False),
        ("spec/chips.py", 5, False),
        ("analysis/inspection.py", 0, False),
        ("runtime/launch.py", 0, False),
        ("runtime/process.py", 0, False),
        ("measure/supervisor.py", 0, False),
    ],
)
def test_a_change_of_code_does_too(tmp_path, monkeypatch, path, stages, redraws):
    monkeypatch.setattr(
        fingerprint, "PACKAGE", shutil.copytree(fingerprint.PACKAGE, tmp_path / "p")
    )
    before = grid_of()
    stamp = before.stamp("report")
    with (tmp_path / "p" / path).open("a") as file:
        file.write("# changed\n")
    assert len(new_stages(before, grid_of())) == stages
    assert (grid_of().stamp("report") != stamp) == redraws


def test_a_new_library_version_measures_again(monkeypatch):
    before = grid_of()
    monkeypatch.setattr("rematlab.runtime.host.metadata.version", lambda name: "99")
    assert len(new_stages(before, grid_of())) == 5


def test_large_checks_and_timed_jobs_run_alone_and_others_share_the_gpus(monkeypatch):
    small, large = cell("mlp", devices=2), cell("vit_h", seq_len=4096, batch_size=1024)
    assert Host().share("check", small) < WHOLE_HOST == Host().share("check", large)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5")
    monkeypatch.setattr("rematlab.runtime.host.has_nvidia_gpu", lambda: True)
    assert [Host().share(stage, small) for stage in ("compile", "time")] == [333, WHOLE_HOST]


@pytest.mark.parametrize(("devices", "gib"), [(8, 4), ("auto", 8)])
def test_a_search_for_the_device_count_asks_for_the_memory_of_two_compiles(devices, gib):
    request = Cluster(Options()).request("plan", cell(target="h100", devices=devices), [], 1, False)
    assert request["mem_mb"] == gib * 1024


def test_a_clusters_job_asks_for_what_its_cell_needs_and_more_on_retry(tmp_path):
    row = {
        "status": "compiled",
        "platform": "gpu",
        "compile_s": 60.0,
        "params": 0,
        "host_bytes": 2**30,
    }
    write_record(tmp_path / "fits", [row])
    write_record(tmp_path / "oom", [row | {"status": "oom"}])
    cluster, wide = Cluster(Options()), cell(devices=16, devices_per_host=8)

    def asked(one, record, attempt=1):
        request = cluster.request("time", one, [tmp_path / record], attempt, False)
        return [request[key] for key in ("gres", "nodes", "mem_mb", "runtime")]

    assert asked(wide, "fits") == ["gpu:8", 2, 12 * 1024, 11]
    assert asked(wide, "fits", attempt=2) == ["gpu:8", 2, 24 * 1024, 22]
    assert (
        asked(wide, "oom")[:2] == asked(cell(target="h100", devices=64), "none")[:2] == ["", None]
    )


@pytest.mark.parametrize(
    ("cause", "options", "reopened"),
    [
        ("10.0", {"timeout_s": 10}, False),
        ("10.0", {"timeout_s": 11}, True),
        ("signal", {}, False),
        ("signal", {"retry": True}, True),
    ],
)
def test_an_interrupted_cell_is_tried_again_when_asked(tmp_path, cause, options, reopened):
    grid = grid_of(output=str(tmp_path), **options)
    folder = tmp_path / "cells" / next(iter(grid.cells))
    folder.mkdir(parents=True)
    (folder / "interrupted").write_text(cause)
    prepare(grid)
    assert (
        len(list(tmp_path.glob("archive/cells/*/interrupted")))
        == reopened
        != (folder / "interrupted").exists()
    )


def test_the_default_grids_run_on_one_device():
    for source in (Source.file(ROOT / "config.yaml"), Source("no keys", {})):
        assert {one.devices for one in load_config([source], available=1).cells} == {1}


@pytest.mark.parametrize(
    ("values", "available", "counts", "left_out"),
    [
        ({}, None, {1, 2}, ()),
        ({}, 2, {1, 2}, ()),
        ({}, 1, {1}, (2,)),
        ({"devices": [1, 2]}, 1, {1, 2}, ()),
        ({"devices": [2, "4 If Available", "8 if available"]}, 4, {2, 4}, (8,)),
        ({"target": "h100"}, 1, {1, 2}, ()),
        ({"policies": {"name": "mine", "layout": {"devices": 2}}}, 1, {2}, ()),
    ],
)
def test_only_a_count_marked_if_available_is_left_out(values, available, counts, left_out):
    config = load_config([Source.file(ROOT / "config.yaml"), Source("mine", values)], available)
    assert ({one.devices for one in config.cells}, config.left_out) == (counts, left_out)


def test_a_grid_of_which_nothing_is_available_is_refused():
    with pytest.raises(InputError, match="mine: devices: this host has none of these counts"):
        load_config([Source("mine", {"devices": "2 if available"})], available=1)


@pytest.mark.slow
def test_a_host_with_one_gpu_says_that_it_leaves_the_second_count_out(tmp_path):
    one_gpu = os.environ | {"JAX_PLATFORMS": "cuda", "CUDA_VISIBLE_DEVICES": "0"}
    done = rematlab("run", ROOT / "config.yaml", "-o", tmp_path, "--", "-n", env=one_gpu)
    assert "The cells with 2 devices are left out" in done.stderr
