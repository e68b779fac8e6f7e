"""A cluster's search plans for its whole node, and runs only what its own job can hold."""

from types import SimpleNamespace

import jax
import pytest

from rematlab.analysis import host_budget
from rematlab.runtime import host

GIB = 2**30


@pytest.fixture
def small_job(monkeypatch):
    """It has 4 GiB of a node of 1,000, and uses 1."""
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=GIB))
    monkeypatch.setenv(host.WHOLE_NODE, "1")
    monkeypatch.setenv(host.PINNED_VARIABLE, "1000")
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(total=1000 * GIB))
    monkeypatch.setattr(host.psutil, "Process", lambda: process)
    monkeypatch.setattr(host, "job_memory_bytes", lambda: 4 * GIB)
    monkeypatch.setattr(jax, "local_device_count", lambda: 2)


@pytest.mark.parametrize(
    ("platform", "peak_gib", "host_gib", "runs"),
    [
        ("gpu", 50, 0, True),
        ("gpu", 50, 0.25, True),
        ("gpu", 50, 2, False),
        ("cpu", 0.25, 0, True),
        ("cpu", 2, 0, False),
    ],
)
def test_a_step_that_fits_the_node_runs_only_if_it_fits_the_job(
    small_job, monkeypatch, platform, peak_gib, host_gib, runs
):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    step = SimpleNamespace(peak_bytes=peak_gib * GIB, host_bytes=host_gib * GIB)
    assert host_budget.host_share_bytes(None, 2) == 450 * GIB
    assert host_budget.job_can_hold(step) == runs
