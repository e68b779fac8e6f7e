import doctest
import importlib
import os
import re
import zipfile

import pytest

import rematlab
from rematlab.results import schema
from rematlab.spec.catalog import MODELS, POLICIES
from rematlab.spec.config import KEYS
from rematlab.spec.model import ModelSpec
from rematlab.spec.target import CHIPS
from rematlab.spec.training import Training
from rematlab.spec.tuning import TUNING_KEYS
from tests.helpers import ROOT, python


def documented(page):
    return set(re.findall(r"`([\w.]+)", (ROOT / "docs" / page).read_text()))


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("config.md", KEYS),
        ("models.md", [*MODELS, *set(ModelSpec.model_fields) - {"name", "family", *TUNING_KEYS}]),
        ("fine_tuning.md", TUNING_KEYS),
        ("training.md", Training.model_fields),
        ("targets.md", [name.partition("-")[0] for name in CHIPS]),
        ("plans.md", [*POLICIES, *rematlab.Plan.model_fields]),
        ("results.md", [name for table in schema.TABLES.values() for name in table]),
        ("python.md", rematlab.__all__),
    ],
)
def test_the_docs_list_what_the_tables_hold(page, names):
    assert set(names) <= documented(page)


def test_no_public_name_needs_nnx():
    """Flax 0.12.12 cannot import it under JAX 0.12.2."""
    resolve = "[getattr(rematlab, name) for name in rematlab.__all__]"
    python("-c", f"import sys; sys.modules['flax.nnx'] = None; import rematlab; {resolve}")


def test_every_public_name_resolves():
    assert all(callable(getattr(rematlab, name)) for name in rematlab.__all__)


@pytest.mark.parametrize(
    "name",
    [
        "spec.plan",
        "remat.stack",
        "remat.cut.checkpoint",
        "train.state",
        "train.step",
        "models.build",
        "models.attention_maps",
        "_inspect",
    ],
)
def test_docstring_examples_run(name):
    result = doctest.testmod(importlib.import_module(f"rematlab.{name}"))
    assert result.attempted and not result.failed


def test_the_python_page_runs():
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S):
        exec(code.replace('"results"', repr(str(ROOT / "results/reference"))), namespace)
    assert namespace["losses"][-1] < namespace["losses"][0]


@pytest.mark.slow
def test_a_wheel_carries_the_workflow(tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    (tmp_path / "grid.yaml").write_text("models: mlp\npolicies: full\nmeasure: false\n")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = python("-m", "rematlab", "run", "grid.yaml", "-o", "out", cwd=tmp_path, env=env)
    assert "site/rematlab/_bundled/profiles" in done.stderr
    assert "mlp, 1 device" in (tmp_path / "out/report.html").read_text()
