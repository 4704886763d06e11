# Minutes on two CPU cores. These are also the defaults: a config needs only what differs.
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
