# LoRA on a small pretrained model, which is downloaded once. See docs/guides/train.md.
model: hf:HuggingFaceTB/SmolLM2-135M-Instruct
init: hf:HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 8
data: {files: orders.jsonl, prompt: question, answer: reply}
held_out: 0.1
policy: none
seq_len: 24
batch_size: 4
optimizer: adamw
learning_rate: 0.002
steps: 30
eval_every: 10
