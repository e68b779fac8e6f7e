"""The rule check."""

from rematlab.measure import job, stage_table

job.main(stage_table.CHECK)
