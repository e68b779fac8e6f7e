"""Has the suite's processes share what they compile."""

import jax

from rematlab.measure.compile_cache import use_cache
from rematlab.verify.items import Workspace


def share_compiled(workspace: Workspace) -> None:
    """Programs, and a GPU's choice of kernel for each matmul, which takes most of the compiling."""
    use_cache(workspace.folder / "compiled")
    jax.config.update(
        "jax_persistent_cache_enable_xla_caches", "xla_gpu_per_fusion_autotune_cache_dir"
    )
