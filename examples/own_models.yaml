# Your own model, in four frameworks. The last needs `pip install equinox`.
models:
  - models/in_jax.py:workload
  - models/in_linen.py:workload
  - {name: lora, base: models/in_nnx.py:workload, rank: 8}
  - models/in_equinox.py:workload
# These blocks name no tensor, so their matmuls are numbered.
policies: [none, full, {name: first_matmul, save: [dot_0]}]
devices: 1
seq_len: 128
