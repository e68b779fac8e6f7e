"""The command that the workflow's rules call: one stage, or round, of one or more cells."""

import argparse
import sys
from pathlib import Path

from rematlab.measure.supervisor import Job, WorkerFailed, supervise
from rematlab.spec.errors import InputError


def main() -> int:
    """A cell that fails does not keep the job's other cells from their turn."""
    parser = argparse.ArgumentParser("python -m rematlab.measure.job", description=__doc__)
    parser.add_argument("record", help="the name of the file to make in each folder")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--cache", required=True, type=Path)
    parser.add_argument("--timeout", required=True, type=float)
    parser.add_argument("--check", help="the check's record, if the cells are to be run")
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--last-try", type=int, default=1)
    args = parser.parse_args()
    job, failed = (
        Job(args.cache, args.timeout, args.check, args.cluster, bool(args.last_try)),
        False,
    )
    for folder in args.folders:
        try:
            line = supervise(folder / args.record, job)
        except (WorkerFailed, InputError, OSError) as error:
            line, failed = str(error), True
        if line:
            print(line, file=sys.stderr, flush=True)
    return failed


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
