batch_size: 4
data:
  answer: reply
  files: pairs.jsonl
  prompt: question
eval_batches: 1
held_out: 0.25
init: hf:example/tiny
learning_rate: 0.05
lora_rank: 2
model: hf:example/tiny
optimizer: adamw
seq_len: 24
steps: 3
