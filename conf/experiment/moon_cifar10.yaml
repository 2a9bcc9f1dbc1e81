# @package _global_
# The MOON paper's settings on CIFAR-10, with its projection head
defaults:
  - override /algorithm: moon
  - override /data: cifar10
  - override /partition: dirichlet
  - override /model: lenet5

rounds: 100
algorithm:
  mu: 5.0
data:
  normalize: true
  augment: [crop, flip]
partition:
  clients: 10
  alpha: 0.5
  capped: true
model:
  projection: 256
local:
  epochs: 10
  batch_size: 64
  lr: 0.01
  momentum: 0.9
  weight_decay: 1.0e-5
