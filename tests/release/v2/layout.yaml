version: 3
name: auto
save:
- everything
layout:
  devices: 2
  sharding: fsdp_tp
  tensor_parallel: 2
