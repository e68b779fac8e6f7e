"""`python -m rematlab` is the `rematlab` command."""

from rematlab.cli.app import main

main()
