# How do Llama 3 8B and 70B scale from 8 to 64 H100s, and with which policy?
# Memory and time are estimated, so this needs no GPU and no extra.
compile: false
models: [llama3_8b, llama3_70b]
policies: [none, save_qkv_proj, full, streamed]
target: h100
devices: [8, 16, 32, 64]
batch_size: 64 # global, which is strong scaling; set per_device_batch_size for weak scaling
seq_len: 2048
dtype: bfloat16
optimizer: adamw
sharding: fsdp
memory_fraction: 0.9
output: results/scaling
