tokens: 5000000
epochs: 4.0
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
  architecture: llama
  width: 16
  layers: 1
  heads: 2
  context: 16
  dropout: 0.0
  dense: false
  memory: true
head:
  form: margin
  prototypes: 4096
  active: 16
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
  reseed_every_steps: 50
optimizer:
  batch_rows: 16
  learning_rate: 0.004
  bank_learning_rate: 0.03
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
  rate: 10.0
  decay: 0.6
  tokens_per_prototype: 16
  active: 4
  key_depth: 0.5
  key_width: 256
  context_weight: 0.6
  blocks: 4
polish:
  tokens: 1000000
  passes: 3
  least_steps: 0
  batch_tokens: 1024
  learning_rate: 0.03
  anchor_weight: 0.6
  next_token_share: 0.5
  token_prototype_share: 0
hardware:
  zero: 2
  micro_batch_rows: 4
  precision: auto
  activation_checkpointing: false
  offload: none
  compile: false
  deepspeed_json: null
  timeout_minutes: 15
checkpoint:
  every_steps: 16
  keep: 1
log:
  every_steps: 4
  evaluate_every_steps: 500
  evaluation_tokens: 1000
  trackers: []
