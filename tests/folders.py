"""Folders with a user's files in them, and what a command changed there."""

import os
import shutil

from tests.helpers import ROOT

V1 = ROOT / "tests/release/v1"
# Named like ours, and yet in the way of nothing.
BYSTANDERS = (
    *("figures/paper/a.svg", "figures/overhead_final.png", "figures/pareto.pdf"),
    *("figures/convergence.png", "report.htm", "summary.csv.bak", "summary_old.parquet"),
    *("archive/summary.parquet", "cells/notes.txt", "cells/mine/compile.parquet"),
    *("checkpoints/step-00000002.best/_METADATA", "checkpoints/step-00000002.tar.gz"),
    *("checkpoints/step-00000001.deleted/notes.txt", "checkpoints/step-1/notes.txt"),
    *("auto_1.yaml.bak", "auto_best.yaml", "config.yml", "hlo.txt.1", "tensorboard/notes.txt"),
)


def put(folder, *names):
    """Write a user's file at each path. Returns them as `contents` does."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my own {name}\n")
    return {name: f"my own {name}\n".encode() for name in names}


def contents(folder):
    """Every file and link, but for what rematlab and Snakemake keep in folders of their own."""
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*")}
    return {
        name: os.readlink(path) if path.is_symlink() else path.read_bytes()  # noqa: PTH115
        for name, path in paths.items()
        if (path.is_symlink() or path.is_file()) and not name.startswith((".rematlab/", ".snake"))
    }


def released(name, folder):
    """A copy of a folder that release 0.1 wrote, without the state that a user may delete."""
    return shutil.copytree(V1 / name, folder / name, ignore=shutil.ignore_patterns(".rematlab"))
