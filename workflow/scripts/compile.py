"""The rule compile."""

from rematlab.stages import job, table

job.main(table.COMPILE)
