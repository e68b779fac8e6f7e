# Every strategy on one model, and so on one Pareto plot. Two streams let reversible take part.
models: [{name: vit_t_reversible, base: vit_t, residual: reversible, dropout: 0.1}]
policies:
  - none
  - full
  - dots
  - dots_with_no_batch_dims
  - mid_attention
  - selective
  - save_out_proj
  - save_qkv_proj
  - save_dot_except_mlp
  - save_dot_except_mlpwi
  - minimal
  - minimal_with_context
  - qkv_proj_offloaded
  - minimal_offloaded
  - sqrt
  - binomial
  - reversible
  - fused_update
  - streamed
  - minimum_memory
  - {name: every_second_layer, layers: [{every: 2, save: everything}]}
  - {name: last_four_layers, layers: [{start: -4, save: everything}]}
  - {name: microbatches, base: none, microbatches: 4}
  - {name: chunks, mlp_chunks: 4, loss_chunks: 4}
  - {name: reversible_fused, base: reversible, fused_update: true}
devices: 1
batch_size: 4
seq_len: 256
