# @package _global_
# PFLlib's leaderboard on Fashion-MNIST, with its own split and scaling
defaults:
  - override /data: fashion_mnist
  - override /partition: pfllib
  - override /model: pfllib_cnn

rounds: 2000
data:
  resplit: 0.25
  normalize: [0.5, 0.5]
local:
  batch_size: 10
  lr: 0.005
