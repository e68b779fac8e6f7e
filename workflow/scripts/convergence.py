"""The rule convergence: joins the metrics of finished training runs, given their markers."""

import sys
from pathlib import Path

from rematlab.flow.convergence import write_curves

write_curves(*map(Path, sys.argv[1:]))
