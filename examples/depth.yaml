# How memory grows with depth: linearly for full, as its root for sqrt, and not at all for binomial
# and reversible. The model is narrow, so that activations outweigh its parameters.
models:
  - &narrow {name: depth 4, base: vanilla, layers: 4, width: 32, mlp: 64, heads: 1, residual: reversible}
  - {<<: *narrow, name: depth 16, layers: 16}
  - {<<: *narrow, name: depth 64, layers: 64}
  - {<<: *narrow, name: depth 256, layers: 256}
policies: [full, sqrt, binomial, reversible]
devices: 1
batch_size: [256, 512] # a doubling, from which the report works out activation memory
seq_len: 64
measure: false
