"""The rule plan."""

from rematlab.measure import job, stage_table

job.main(stage_table.PLAN)
