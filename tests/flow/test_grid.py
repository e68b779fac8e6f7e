import shutil

import pytest

from rematlab.flow import fingerprint
from rematlab.flow.grid import WHOLE_HOST, Grid
from rematlab.spec.config import Source, load_config


def grid_of(**values):
    return Grid(load_config([Source("test", {"models": "mlp", "policies": "full"} | values)]))


def new_stages(before, after):
    fresh = set(after.records()) - set(before.records())
    return sorted(path.rpartition("/")[2][:4] for path in fresh)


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
        ("report/figures.py", 0, True),
        ("spec/catalog.py", 0, False),
        ("measure/gradients.py", 1, False),
        ("measure/timing.py", 3, False),
        ("models/strips.py", 5, False),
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


def test_every_measuring_module_is_in_a_fingerprint():
    patterns = [pattern for patterns in fingerprint._SOURCES.values() for pattern in patterns]
    covered = {path.name for pattern in patterns for path in fingerprint.PACKAGE.glob(pattern)}
    modules = {path.name for path in fingerprint.PACKAGE.glob("measure/[a-z]*.py")}
    assert modules - covered == {"inspection.py"}  # No cell uses it.


def test_a_new_library_version_measures_again(monkeypatch):
    before = grid_of()
    monkeypatch.setattr("rematlab.measure.host.metadata.version", lambda name: "99")
    assert len(new_stages(before, grid_of())) == 5


def test_large_checks_and_all_work_on_an_accelerator_run_alone(monkeypatch):
    small, large = grid_of(), grid_of(models="vit_h", seq_len=4096, batch_size=1024)
    assert small.check_share(*small.cells) < WHOLE_HOST == large.check_share(*large.cells)
    monkeypatch.setattr("rematlab.measure.host.has_accelerator", lambda: True)
    assert grid_of().compile_share(*small.cells) == WHOLE_HOST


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
    grid.reopen_interrupted()
    assert len(list(tmp_path.glob("archive/cells/*/interrupted"))) == reopened != folder.exists()
