"""The rule estimate."""

from rematlab.measure import job, stage_table

job.main(stage_table.ESTIMATE)
