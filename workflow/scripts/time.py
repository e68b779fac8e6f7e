"""The rule time."""

from rematlab.stages import job, table

job.main(table.TIME)
