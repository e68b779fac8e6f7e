# Does Llama 3 8B fit on H100s at 8,192 tokens, and with what? Needs the extra cuda, and no GPU.
models: llama3_8b
policies:
  - {name: full, loss_chunks: 8}
  - {name: attention, save: [qkv, context, attn_out], loss_chunks: 8}
  - {name: minimal_with_context, loss_chunks: 8}
  - {name: none, loss_chunks: 8}
  - {name: minimal_offloaded, loss_chunks: 8}
target: h100
devices: [8, 64]
per_device_batch_size: 1
seq_len: 8192
dtype: bfloat16
optimizer: adamw
sharding: fsdp
