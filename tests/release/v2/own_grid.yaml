batch_size: 512
measure: false
models:
- own.py:model
policies:
- none
- segments.yaml
