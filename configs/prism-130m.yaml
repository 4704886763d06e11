# The paper's smallest shape. The training recipe is ours: the paper's was not at hand.
tokens: 10B
data:
  tokenizer: openai-community/gpt2
  holdout: 0.001
model:
  architecture: gpt2
  width: 768
  layers: 12
  heads: 12
  context: 1024
head:
  prototypes: 8192
  active: 16
  dead_after_tokens: 20M
  reseed_every_steps: 200
optimizer:
  batch_rows: 512
  learning_rate: 6e-4
  muon: true
  muon_rate_ratio: 5.5  # 0.2 √width, which gives its steps the size of AdamW's
  bank_learning_rate: 5e-3
  warmup_share: 0.02
  decay_share: 1  # a straight line from the peak to zero
polish:
  tokens: 4M
  batch_tokens: 4096
hardware:
  micro_batch_rows: 16
checkpoint:
  every_steps: 1000
log:
  evaluate_every_steps: 1000
  evaluation_tokens: 1M
