from tests.helpers import ROOT

PACKAGE = ROOT / "pkg/rematlab"


def test_only_upstream_names_a_librarys_private_modules():
    users = {path.parent for path in PACKAGE.rglob("*.py") if "._src" in path.read_text("utf-8")}
    assert users == {PACKAGE / "upstream"}
