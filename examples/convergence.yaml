# rematlab run examples/convergence.yaml -o results/convergence -- convergence
convergence: train.yaml
models: {name: byte_lm, layers: 3}
policies: [none, full, sqrt, auto]
devices: 1
batch_size: 16
seq_len: 64
optimizer: adamw
measure: false
