"""The rule confirm."""

from rematlab.measure import job

job.confirm_main()
