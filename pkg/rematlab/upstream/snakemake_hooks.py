"""Hooks into Snakemake: its log, and the moments at which it is about to change files.

Snakemake reads a Snakefile for every question, such as a graph or a summary. Its `onstart` cannot
take the place of these hooks: that is skipped in a module and under `--no-hooks`, and runs under
`--touch`.

Checked on Snakemake 9.27.2.
"""

import logging
from collections.abc import Callable

from snakemake.api import Workflow
from snakemake.scheduling.job_scheduler import JobScheduler


def before_jobs(workflow: Workflow, action: Callable[[set[str]], None]) -> None:
    """Call `action` with the output and log files of all jobs, if these are really to be run."""
    schedule = JobScheduler.schedule

    def act_and_schedule(scheduler: JobScheduler) -> bool:
        if scheduler.workflow is workflow and not (workflow.dryrun or workflow.touch):
            jobs = workflow.dag.needrun_jobs()
            action({str(path) for job in jobs for path in (*job.output, *job.log)})
        return schedule(scheduler)

    JobScheduler.schedule = act_and_schedule


def before_deleting(workflow: Workflow, action: Callable[[], None]) -> None:
    """Call `action` before `--delete-all-output` deletes anything."""
    delete_output = workflow.delete_output

    def act_and_delete(only_temp: bool = False, dryrun: bool = False) -> None:
        if not dryrun and (not only_temp or workflow.storage_settings.all_temp):
            action()
        delete_output(only_temp=only_temp, dryrun=dryrun)

    workflow.delete_output = act_and_delete


def shorten_log() -> None:
    """Drop the lines about each job that say less than the job's own line and the step count."""
    starts = ("Select jobs", "Execute ", "Finished jobid", "Touching")
    logging.getLogger("snakemake.logging").addFilter(
        lambda record: not str(record.msg).startswith(starts)
    )
