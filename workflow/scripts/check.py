"""The rule check."""

from rematlab.stages import job, table

job.main(table.CHECK)
