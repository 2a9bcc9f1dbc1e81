# @package _global_
# PFLlib's network and usual settings on Fashion-MNIST, with 20 clients
defaults:
  - override /data: fashion_mnist
  - override /partition: dirichlet
  - override /model: pfllib_cnn

rounds: 2000
data:
  normalize: true
partition:
  clients: 20
  alpha: 0.1
local:
  epochs: 1
  batch_size: 10
  lr: 0.005
