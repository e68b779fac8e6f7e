import json

import pytest

from rematlab import read_summary
from rematlab.spec.cell import SHARDINGS
from tests.helpers import TINY, rematlab

pytestmark = pytest.mark.acceptance


def summary_of(folder, **grid):
    (folder / "grid.yaml").write_text(json.dumps({"devices": 4, "rounds": 1} | grid))
    rematlab("run", "grid.yaml", "-o", "out", cwd=folder)
    return read_summary(folder / "out")


def test_every_sharding_gives_the_plain_gradient_on_two_hosts(tmp_path):
    grid = {"models": [TINY | {"layers": 2}], "policies": "full", "seq_len": 16}
    summary = summary_of(
        tmp_path, sharding=SHARDINGS, tensor_parallel=2, devices_per_host=2, **grid
    )
    print(summary[["sharding", "status", "peak_bytes", "grad_error", "step_s"]])
    assert list(summary["status"]) == ["ok"] * len(SHARDINGS)
    assert summary["grad_error"].lt(1e-5).all()


def test_ranks_agree_on_the_planners_plan(tmp_path):
    model = {"name": "mlp", "width": 32, "layers": 4}
    grid = {"models": [model], "policies": "auto", "batch_size": 1024, "memory_limit": "400KiB"}
    (row,) = summary_of(tmp_path, devices_per_host=2, **grid).to_dict("records")
    assert row["status"] == "ok" and row["peak_bytes"] <= 400 * 1024
