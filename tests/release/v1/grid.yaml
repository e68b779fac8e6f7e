batch_size: 2
convergence: half.yaml
models:
- base: byte_lm
  heads: 2
  layers: 2
  mlp: 8
  name: small
  width: 4
policies:
- none
- plan.yaml
- auto
rounds: 2
seq_len: 8
