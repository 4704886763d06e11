# Sized for about an hour on one recent GPU.
tokens: 1B
data:
  vocabulary: 16384
model:
  architecture: llama
  width: 512
  layers: 8
  heads: 8
  context: 512
head:
  prototypes: 2048
  dead_after_tokens: 5M
  reseed_every_steps: 200
optimizer:
  batch_rows: 128
  learning_rate: 2e-3
  muon: true
  muon_rate_ratio: 4.5  # 0.2 √width, which gives its steps the size of AdamW's
  bank_learning_rate: 1e-2
  warmup_share: 0.02
  decay_share: 0.3
polish:
  tokens: 4M
  batch_tokens: 4096
hardware:
  micro_batch_rows: 64
checkpoint:
  every_steps: 2000
log:
  evaluate_every_steps: 1000
  evaluation_tokens: 500k
