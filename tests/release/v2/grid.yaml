batch_size: 2
context_parallel: 2
devices: 2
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
rounds: 2
seq_len: 8
sharding: fsdp
