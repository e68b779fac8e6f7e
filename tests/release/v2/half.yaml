batch_size: 4
data: text.txt
dtype: float16
eval_batches: 1
learning_rate: 0.05
model:
  base: byte_lm
  heads: 2
  layers: 2
  mlp: 8
  name: small
  width: 4
optimizer: adamw
policy: fused_update
seq_len: 8
steps: 3
