# Which hardware, and how much of it, for one training run? See docs/guides/size.md.
models: llama3_8b
policies: auto
sharding: auto
target: [a100-80gb, h100, b200]
devices: [8, 16, 32, 64, 128]
batch_size: 512
seq_len: 8192
dtype: bfloat16
optimizer: adamw
tokens: 300B
# Made up, for one device and hour. Put your own quotes here.
price: {a100-80gb: 1.50, h100: 2.50, b200: 5.00}
# Every cell is estimated. The cheapest and the quickest are compiled too.
compile: recommended
output: results/sizing
