"""The guards of `make verify-bundle` and of its command. tests/acceptance builds and runs one."""

import json
import platform
import shutil
import sys
import zipfile

import pytest

from tests.folders import contents, put
from tests.helpers import ROOT, python

TOOLS = ROOT / "tools/verify_bundle"
HERE = {"python": "{}.{}".format(*sys.version_info), "processor": platform.machine()}


def bundle_in(folder, **manifest):
    """Its only wheel is a `rematlab` that prints its arguments and exits with 1."""
    shutil.copy(TOOLS / "verify.py", folder)
    (folder / "bundle.json").write_text(json.dumps(HERE | {"wheels": ["a.whl"]} | manifest))
    with zipfile.ZipFile(folder / "a.whl", "w") as wheel:
        wheel.writestr("rematlab/__init__.py", "")
        wheel.writestr("rematlab/__main__.py", "import sys; print(*sys.argv[1:]); sys.exit(1)")
    return folder


def test_it_runs_its_own_wheels_with_our_flags_and_leaves_its_folder_as_it_was(tmp_path):
    before = contents(bundle_in(tmp_path))
    done = python(tmp_path / "verify.py", "-o", "out", "--only", "jit", check=False)
    assert (done.returncode, done.stdout) == (1, "verify -o out --only jit\n")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ({"python": "3.99"}, f"BUNDLE_PYTHON={HERE['python']}"),
        ({"processor": "other"}, f"BUNDLE_PROCESSOR={HERE['processor']}"),
        ({"wheels": ["lost.whl"]}, "Copy the bundle again"),
    ],
)
def test_a_bundle_that_cannot_run_here_names_the_remedy(tmp_path, manifest, words):
    done = python(bundle_in(tmp_path, **manifest) / "verify.py", "-o", "out", check=False)
    assert done.returncode == 2 and words in done.stderr


def test_building_replaces_no_file_that_it_did_not_write(tmp_path):
    put(bundle_in(tmp_path), "mine.whl")
    before = contents(tmp_path)
    done = python(TOOLS / "build.py", "--python=3.12", "--processor=x86_64", tmp_path, check=False)
    assert done.returncode == 1 and "mine.whl: is no part of a bundle" in done.stderr
    assert contents(tmp_path) == before
