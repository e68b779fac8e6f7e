"""Runs `rematlab verify` from the wheels beside this file, and installs nothing.

Usage: python3 verify.py -o FOLDER [--only TOPIC] [--time-limit SECONDS]
"""

import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent


def _unfit(python: str, processor: str) -> str:
    """Why the bundle cannot run in this interpreter; empty if it can."""
    own_python, own_processor = ".".join(platform.python_version_tuple()[:2]), platform.machine()
    if (sys.platform, own_python, own_processor) != ("linux", python, processor):
        return (
            f"This bundle is for Python {python} on Linux {processor}, and this is Python "
            f"{own_python} on {platform.system()} {own_processor}. For Linux, build one with "
            f"`make verify-bundle BUNDLE_PYTHON={own_python} BUNDLE_PROCESSOR={own_processor}`"
        )
    if missing := [name for name in ("jax", "flax", "optax") if not importlib.util.find_spec(name)]:
        return f"{sys.executable} lacks {', '.join(missing)}. Use the Python that you train with"
    return ""


def main() -> int:
    """Returns the exit code of `rematlab verify`, or 2 if that cannot be started."""
    manifest = json.loads((BUNDLE / "bundle.json").read_bytes())
    if reason := _unfit(manifest["python"], manifest["processor"]):
        print(reason, file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="rematlab-bundle-") as scratch:
        packages = str(Path(scratch, "packages"))
        for name in manifest["wheels"]:
            try:
                with zipfile.ZipFile(BUNDLE / name) as wheel:
                    wheel.extractall(packages)
            except (OSError, zipfile.BadZipFile) as error:
                remedy = "Copy the bundle again, or set TMPDIR to a folder with room"
                print(f"{name}: cannot be unpacked: {error}. {remedy}", file=sys.stderr)
                return 2
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, (packages, os.environ.get("PYTHONPATH")))),
            # Python would otherwise write bytecode beside the machine's own packages.
            "PYTHONPYCACHEPREFIX": str(Path(scratch, "bytecode")),
        }
        command = [sys.executable, "-Pm", "rematlab", "verify", *sys.argv[1:]]
        try:
            return subprocess.run(command, env=os.environ | variables).returncode
        except KeyboardInterrupt:
            return 130


if __name__ == "__main__":
    sys.exit(main())
