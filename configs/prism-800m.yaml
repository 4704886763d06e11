# The paper's third shape. The training recipe is ours: the paper's was not at hand.
tokens: 20B
data:
  tokenizer: openai-community/gpt2
  holdout: 0.001
model:
  architecture: gpt2
  width: 1280
  layers: 36
  heads: 20
  context: 1024
head:
  prototypes: 16384
  active: 16
  dead_after_tokens: 20M
  reseed_every_steps: 200
optimizer:
  batch_rows: 512
  learning_rate: 2.5e-4
  muon: true
  muon_rate_ratio: 7.2  # 0.2 √width, which gives its steps the size of AdamW's
  bank_learning_rate: 5e-3
  warmup_share: 0.02
  decay_share: 1  # a straight line from the peak to zero
polish:
  tokens: 4M
  batch_tokens: 4096
hardware:
  micro_batch_rows: 8
checkpoint:
  every_steps: 1000
log:
  evaluate_every_steps: 1000
  evaluation_tokens: 1M
