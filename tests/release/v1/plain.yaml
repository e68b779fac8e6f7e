batch_size: 4
data: text.txt
eval_batches: 1
learning_rate: 0.05
model: own.py:plain
optimizer: adamw
seq_len: 8
steps: 3
