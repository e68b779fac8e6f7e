"""Builds a folder that runs `rematlab verify` on a machine with JAX, Flax, Optax and no network.

`make verify-bundle` runs this file. It needs only pip, which finds the wheels as it is set up to.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
COMMAND, MANIFEST = "verify.py", "bundle.json"
# What `verify` imports, beyond what JAX, Flax and Optax bring. pip adds what these need.
NEEDED = ("filelock", "platformdirs", "pydantic", "typer")
# Taken without what they need. Flax brings an Orbax with all of that, but we need a recent one.
# The others need more only to reach a model hub.
ALONE = ("orbax-checkpoint", "safetensors", "tokenizers")
# The wheel of the PyArrow in constraints.txt is 60 MiB by itself. Earlier ones are smaller.
PYARROW = "pyarrow<23"
# The minor versions of glibc that wheels may need. JAX's own need 2.27, and PyArrow's 2.28.
GLIBC_MINORS = range(17, 29)


def _pip(*arguments: str | Path) -> None:
    quietly = ("--quiet", "--disable-pip-version-check")
    if subprocess.run([sys.executable, "-m", "pip", *arguments, *quietly]).returncode:
        sys.exit("pip failed, so no bundle was built. Check the Python version and the processor")


def _gather(folder: Path, python: str, processor: str) -> None:
    """Put the wheels and the command into an empty folder."""
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    download = [
        *("download", "--dest", str(folder), "--only-binary=:all:"),
        *("--implementation=cp", f"--python-version={python}"),
        *(f"--platform={platform}_{processor}" for platform in platforms),
    ]
    pinned = ("--constraint", str(ROOT / "constraints.txt"))
    _pip(*download, *pinned, *NEEDED)
    _pip(*download, *pinned, "--no-deps", *ALONE)
    _pip(*download, PYARROW)
    _pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    wheels = sorted(path.name for path in folder.iterdir())
    manifest = {"python": python, "processor": processor, "wheels": wheels}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    shutil.copy(HERE / COMMAND, folder)


def _earlier_bundle(folder: Path) -> list[Path]:
    """The files of the bundle that is in a folder. Exits if the folder holds anything else."""
    present, ours = sorted(folder.glob("*")), []
    if folder / MANIFEST in present:
        ours = [COMMAND, MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["wheels"]]
    if others := [path for path in present if path.name not in ours]:
        sys.exit(f"{others[0]}: is no part of a bundle. Move it, or set BUNDLE to another folder")
    return present


def main() -> None:
    """Build the bundle that the command line describes, in place of an earlier one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", required=True, help="that machine's version, such as 3.12")
    parser.add_argument("--processor", required=True, help="what `uname -m` prints there")
    args = parser.parse_args()
    earlier = _earlier_bundle(args.folder)
    with tempfile.TemporaryDirectory() as scratch:
        _gather(Path(scratch), args.python, args.processor)
        for path in earlier:
            path.unlink()
        args.folder.mkdir(parents=True, exist_ok=True)
        for path in Path(scratch).iterdir():
            shutil.copy(path, args.folder)
    size_mib = sum(path.stat().st_size for path in args.folder.iterdir()) / 2**20
    print(f"{args.folder}: {size_mib:.1f} MiB, for Python {args.python} on Linux {args.processor}.")
    print(
        f"Copy it to that machine, and run there: python3 {args.folder.name}/{COMMAND} -o verified"
    )


if __name__ == "__main__":
    main()
