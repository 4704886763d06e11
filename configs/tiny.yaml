# Minutes on two CPU cores. Up to the learning rate, these are also the defaults.
tokens: 5M
data:
  vocabulary: 4096
model:
  architecture: llama
  width: 128
  layers: 3
  heads: 4
  context: 128
head:
  prototypes: 4096
  active: 16
  stride: 4
optimizer:
  batch_rows: 16
  learning_rate: 4e-3
  muon: true
  embedding_rate_ratio: 5
  warmup_share: 0.02
  decay_share: 0.8
