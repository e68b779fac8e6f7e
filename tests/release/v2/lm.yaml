batch_size: 4
data: text.txt
ema: 0.5
eval_batches: 1
learning_rate: 0.05
model:
  base: byte_lm
  dropout: 0.1
  heads: 2
  layers: 2
  mlp: 8
  name: small
  width: 4
optimizer: adamw
seq_len: 8
steps: 3
