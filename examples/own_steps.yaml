# Train steps as they are, raced like any other model: rematlab run examples/own_steps.yaml
models: [own_steps.py:transformer, own_steps.py:lstm]
policies: [none, dots, full, sqrt, auto]
devices: 1
batch_size: 4
seq_len: 256 # The default. These steps do not take it: they fix their own lengths.
memory_limit: 200MiB # The budget of `auto`.
output: results/own_steps
