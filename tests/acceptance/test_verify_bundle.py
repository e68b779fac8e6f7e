"""`make verify-bundle`, and its command in an environment that has only JAX, Flax and Optax."""

import platform
import subprocess
import sys

import pytest

from rematlab.results.store import read_rows
from tests.helpers import ROOT, python

pytestmark = pytest.mark.acceptance

# What a GPU machine is likely to have. Python 3.11 has nothing newer than 0.10.2.
JAX = "0.11.2" if sys.version_info >= (3, 12) else "0.10.2"


def listing(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def test_one_command_verifies_a_bare_machine_and_leaves_it_unchanged(tmp_path):
    machine, bundle, out = tmp_path / "machine", tmp_path / "bundle", tmp_path / "out"
    python("-m", "venv", machine)
    pip = [machine / "bin/python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", f"jax=={JAX}", "flax", "optax"], check=True)
    version, processor = "{}.{}".format(*sys.version_info), platform.machine()
    settings = [f"BUNDLE={bundle}", f"BUNDLE_PYTHON={version}", f"BUNDLE_PROCESSOR={processor}"]
    subprocess.run(["make", "verify-bundle", f"VENV={machine}", *settings], cwd=ROOT, check=True)
    assert sum(path.stat().st_size for path in bundle.iterdir()) < 60 * 2**20
    # Without pip, nothing can be fetched or installed.
    subprocess.run([*pip, "uninstall", "--yes", "pip"], check=True)
    before = listing(machine) | listing(bundle)

    variables = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path / "home"), "JAX_PLATFORMS": "cpu"}
    command = [machine / "bin/python", bundle / "verify.py", "-o", out]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True, timeout=600)

    rows = {row["item"]: row for row in read_rows(out / "items.parquet")}
    for item in (
        "attention/values",
        "gradients/full",
        "jit",
        "split",
        "training",
        "cells/short/none",
    ):
        assert rows[item]["status"] == "passed"
    assert f"jax {JAX}," in rows["device"]["versions"]
    assert listing(machine) | listing(bundle) == before
    assert not (tmp_path / "home").exists()
