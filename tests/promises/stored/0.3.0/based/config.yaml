tokens: 1000000
epochs: null
loss: answers
seed: 0
data:
  text_field: text
  id_field: null
  format: null
  encoding: null
  separator: null
  delimiter: null
  header_line: null
  no_header: false
  literal_quotes: false
  skip_broken: false
  max_documents: null
  user_template: null
  answer_template: null
  control_tokens: null
  tokenizer: null
  vocabulary: 4096
  holdout: 0.0
  weights: []
  exclude: []
model:
  architecture: pretrained
  width: 16
  layers: 2
  heads: 2
  context: 96
  dropout: 0.0
  dense: false
  memory: false
head:
  form: margin
  prototypes: 16
  active: 4
  residual: true
  trained: true
  inherited: true
  stride: 4
  r1_weight: 0.1
  r2_weight: 0.15
  residual_weight: 0.15
  diversity_weight: 0.0
  ramp_share: 1.0
  least_ramp_steps: 2000
  dead_after_tokens: 200000
  reseed_every_steps: 0
optimizer:
  batch_rows: 8
  learning_rate: 5.0e-05
  bank_learning_rate: 0.001
  embedding_rate_ratio: 1
  muon: false
  muon_rate_ratio: 3.75
  muon_momentum: 0.9
  muon_weight_decay: 0.02
  warmup_share: 0.05
  decay_share: 0.5
  weight_decay: 0.1
  beta1: 0.9
  beta2: 0.95
  epsilon: 1.0e-08
  clip: 1.0
lora:
  rank: 0
  alpha: null
  modules: []
memory:
  rate: 14
  decay: 0.6
  tokens_per_prototype: 3
  active: 32
  key_depth: 0.5
  key_width: 256
  context_weight: 0.6
  blocks: 4
polish:
  tokens: 300000
  passes: 2
  least_steps: 80
  batch_tokens: 1024
  learning_rate: 0.1
  anchor_weight: 0.6
  next_token_share: 0.5
  token_prototype_share: 0
hardware:
  zero: auto
  micro_batch_rows: 2
  precision: fp32
  activation_checkpointing: false
  offload: none
  compile: auto
  deepspeed_json: null
  timeout_minutes: 15
checkpoint:
  every_steps: 500
  keep: 2
log:
  every_steps: 10
  evaluate_every_steps: 500
  evaluation_tokens: 4000
  trackers: []
