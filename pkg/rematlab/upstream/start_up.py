"""The environment variables that XLA and libtpu read only once, when they start.

Checked on JAX 0.10.2, 0.11.2, 0.12.1 and 0.12.2.
"""

import os

from jax._src import xla_bridge

from rematlab.runtime import host


def set_default_variables() -> None:
    """Give a user's own process our defaults for offloading, and for compiling for absent TPUs.

    A function that needs them calls this first. Variables that the user has set stay as they are.
    """
    # Set later, the limit on pinned memory would be believed by the planner and not by XLA.
    pinned = {} if xla_bridge.backends_are_initialized() else host.pinned_defaults()
    for key, value in (host.tpu_defaults() | pinned).items():
        os.environ.setdefault(key, value)
