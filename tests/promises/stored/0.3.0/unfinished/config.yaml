tokens: 384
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
  holdout: 0.01
  weights: []
  exclude: []
model:
  architecture: gpt2
  width: 8
  layers: 1
  heads: 2
  context: 16
  dropout: 0.0
  dense: false
  memory: false
head:
  form: paper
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
  least_ramp_steps: 1
  dead_after_tokens: 200000
  reseed_every_steps: 50
optimizer:
  batch_rows: 6
  learning_rate: 0.01
  bank_learning_rate: 0.01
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
  tokens: 0
  passes: 3
  least_steps: 0
  batch_tokens: 1024
  learning_rate: 0.03
  anchor_weight: 0.6
  next_token_share: 0.5
  token_prototype_share: 0
hardware:
  zero: 2
  micro_batch_rows: 16
  precision: fp32
  activation_checkpointing: false
  offload: none
  compile: false
  deepspeed_json: null
  timeout_minutes: 15
checkpoint:
  every_steps: 500
  keep: 2
log:
  every_steps: 60
  evaluate_every_steps: 500
  evaluation_tokens: 200
  trackers: []
