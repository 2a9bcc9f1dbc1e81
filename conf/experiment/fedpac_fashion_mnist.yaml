# @package _global_
# The FedPAC paper's settings on Fashion-MNIST, with 20 clients
defaults:
  - override /algorithm: fedpac
  - override /data: fashion_mnist
  - override /partition: dominant
  - override /model: fedpac_cnn

rounds: 200
data:
  normalize: true
partition:
  clients: 20
  samples: 600
  test_samples: 600
local:
  epochs: 5
  batch_size: 50
  lr: 0.01
  momentum: 0.5
  weight_decay: 0.0005
