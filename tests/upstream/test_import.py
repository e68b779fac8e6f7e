from tests.helpers import python

# JAX is imported first, since it sets variables of its own.
IMPORT_EVERY_NAME = """
import os, sys
import jax

def state():
    modules = {name: one for name, one in sys.modules.items() if name.partition(".")[0] == "jax"}
    found = {("environ", key): value for key, value in os.environ.items()}
    found |= {("config", key): value for key, value in jax.config.values.items()}
    found["has started"] = jax._src.xla_bridge.backends_are_initialized()
    for name, module in modules.items():
        found |= {(name, key): x for key, x in vars(module).items() if callable(x)}
    return found

import rematlab
from rematlab.runtime import host

# With these, there would be defaults to set.
host.has_nvidia_gpu = lambda: True
host.versions = lambda: "libtpu 1"
before = state()
for name in rematlab.__all__:
    getattr(rematlab, name)
after = state()
print([key for key in before if after[key] is not before[key] and after[key] != before[key]])
print([key for key in after.keys() - before if key[0] == "environ"])
"""


def test_importing_every_public_name_changes_neither_jax_nor_the_environment():
    assert python("-c", IMPORT_EVERY_NAME).stdout.splitlines() == ["[]", "[]"]
