# vit_l on eight devices that are not here. Needs the extras cuda and tpu, and no accelerator.
models: vit_l
policies: [none, full, dots_with_no_batch_dims, mid_attention]
target: [h100, tpu-v5e]
devices: 8
batch_size: 128
seq_len: 768
dtype: bfloat16
kernels: reference
