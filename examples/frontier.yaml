# The planner at five budgets, drawn as a curve over the named policies.
models: vit_t
policies: [auto, none, full, minimal_with_context, sqrt, minimum_memory]
memory_limit: [45MiB, 50MiB, 60MiB, 80MiB, 1GiB]
exclude:
  - policies: [none, full, minimal_with_context, sqrt, minimum_memory]
    memory_limit: [45MiB, 50MiB, 60MiB, 80MiB]
devices: 1
batch_size: 4
seq_len: 256
