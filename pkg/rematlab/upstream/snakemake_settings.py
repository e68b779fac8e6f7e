"""How Snakemake was started, which it has no public way to tell a Snakefile.

Checked on Snakemake 9.27.2.
"""

import sys
from pathlib import Path
from typing import Any


def command_line() -> dict[str, Any]:
    """Snakemake's arguments, with those of its profiles. Empty if a program called its API."""
    cli = sys.modules.get("snakemake.cli")
    return vars(cli.parse_args(sys.argv[1:])[1]) if cli else {}


def config_files(workflow: Any) -> list[Path]:
    """The config files in force: those that the Snakefile names, then those of `--configfile`."""
    given = list(map(Path, workflow.overwrite_configfiles))
    if workflow.config_settings.replace_workflow_config and given:
        return given
    return [*map(Path, workflow.configfiles[len(given) :]), *given]


def typed_config(workflow: Any) -> dict[str, Any]:
    """The keys and values of `--config`."""
    return workflow.config_settings.config


def is_module(workflow: Any) -> bool:
    """Whether the Snakefile is being read as a module of another workflow."""
    return bool(workflow.modifier.parent_modifier)


def is_job(workflow: Any) -> bool:
    """Whether this process only runs a job that another Snakemake submitted."""
    return not workflow.is_main_process


def rule_name(workflow: Any, name: str) -> str:
    """The name of one of our rules in this run. A module's rules may be renamed."""
    return workflow.modifier.modify_rulename(name)
