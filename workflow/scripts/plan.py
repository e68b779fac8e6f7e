"""The rule plan."""

from rematlab.stages import job, table

job.main(table.PLAN)
