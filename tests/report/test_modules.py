"""The figure of saved tensors by module."""

import pandas as pd

from rematlab.report.gallery import drawings
from tests.helpers import cell, frame, made_up_row


def test_a_step_of_your_own_in_microbatches_is_left_out_and_not_drawn_as_saving_nothing(tmp_path):
    rows = [
        made_up_row(cell(policy=policy), 10, [1.0]) | {"cell": name, "params": None, "compile_s": 1}
        for name, policy in {"a": "none", "b": {"name": "micro", "microbatches": 2}}.items()
    ]
    saved = [{"cell": "a", "part": "step", "module": "loss", "bytes": 8, "memory": "device"}]
    every = drawings(frame(rows), None, tmp_path, pd.DataFrame(saved))
    (legend,) = next(one for one in every if one.name == "modules").draw().legends
    assert [label.get_text() for label in legend.texts] == ["none"]
