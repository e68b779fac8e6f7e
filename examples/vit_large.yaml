# All seven sizes at a batch that no laptop could run. Compiling allocates nothing.
models: [dummy, vanilla, vit_t, vit_s, vit_b, vit_l, vit_h]
policies: [none, full, dots_with_no_batch_dims, mid_attention]
devices: 8
batch_size: 128
seq_len: 768
memory_limit: 12GiB # what JAX takes of a 16 GiB card
measure: false
