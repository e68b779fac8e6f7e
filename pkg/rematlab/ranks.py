"""Several processes that run one program: how they meet, and how they agree."""

import os
import socket
import time
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from rematlab.runtime.files import names_in, write_text
from rematlab.runtime.network import address_facing
from rematlab.workload import Tree

# The launcher stops the others at once when a rank dies. This is for when it cannot.
HEARTBEAT_TIMEOUT_S = 20
MEETING_TIMEOUT_S = 300
LOOPBACK = "127.0.0.1"


def _address(meeting: Path, rank: int) -> str:
    """Rank 0 picks a port, and tells the others through a file that they all see."""
    if rank == 0:
        own = LOOPBACK
        if "REMATLAB_RANK" not in os.environ:
            # Every rank reaches srun's host, which under `salloc` is the login node and not ours.
            own = address_facing(os.environ["SLURM_LAUNCH_NODE_IPADDR"])
        with socket.create_server((own, 0)) as probe:
            port = probe.getsockname()[1]
        write_text(meeting, f"{own}:{port}")
    deadline = time.monotonic() + MEETING_TIMEOUT_S
    while meeting.name not in names_in(meeting.parent):
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"{meeting}: rank 0 did not write it. All hosts must share the folder"
            )
        time.sleep(0.1)
    return meeting.read_text()


def join() -> None:
    """Connect to the other ranks, if a launcher started this process as one of several."""
    if "REMATLAB_MEETING" not in os.environ:
        return
    rank = int(os.environ.get("REMATLAB_RANK") or os.environ["SLURM_PROCID"])
    address = _address(Path(os.environ["REMATLAB_MEETING"]), rank)
    jax.distributed.initialize(
        address,
        int(os.environ["REMATLAB_RANKS"]),
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_S,
    )


def leave() -> None:
    """Wait for the other ranks, which would take an early end for a death."""
    jax.distributed.shutdown()


def is_first() -> bool:
    """Whether this is the process that writes."""
    return jax.process_index() == 0


def largest(value: float) -> float:
    """The largest of all ranks' values, on every rank."""
    if jax.process_count() == 1:
        return value
    # As bytes, since JAX would round a float64 to 32 bits.
    gathered = multihost_utils.process_allgather(np.array([value], np.float64).view(np.uint8))
    return float(np.ascontiguousarray(gathered).view(np.float64).max())


def text_of_first(text: str) -> str:
    """The first rank's text, on every rank."""
    if jax.process_count() == 1:
        return text
    own = np.frombuffer(text.encode(), np.uint8)
    size = int(largest(len(own) if is_first() else 0))
    sent = multihost_utils.broadcast_one_to_all(own if is_first() else np.zeros(size, np.uint8))
    return np.asarray(sent, np.uint8).tobytes().decode()


def whole(tree: Tree) -> Tree:
    """Arrays that may span hosts, as NumPy arrays on every rank."""

    def one(x: jax.Array) -> np.ndarray:
        local = getattr(x, "is_fully_addressable", True)
        return np.array(x if local else multihost_utils.process_allgather(x, tiled=True))

    return jax.tree.map(one, tree)
