# @package _global_
# NIID-Bench's settings on Fashion-MNIST, with its Dirichlet split
defaults:
  - override /data: fashion_mnist
  - override /partition: dirichlet
  - override /model: lenet5

rounds: 50
partition:
  clients: 10
  alpha: 0.5
  capped: true
model:
  padded: false
local:
  epochs: 10
  batch_size: 64
  lr: 0.01
  momentum: 0.9
  weight_decay: 1.0e-5
