# rematlab train examples/train.yaml -o results/train
# A small language model on the bytes of Python's own standard library.
model: {name: byte_lm, layers: 3}
policy: full
data: python:stdlib
batch_size: 16
seq_len: 64
optimizer: adamw
learning_rate: 4e-3
warmup_steps: 30
decay: cosine
steps: 500
eval_every: 100
save_every: 250
