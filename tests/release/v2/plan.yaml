version: 1
name: mine
save:
- qkv
layers:
- save:
  - everything
  start: -1
