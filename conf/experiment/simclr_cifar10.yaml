# @package _global_
# FederatedScope's settings for SimCLR on CIFAR-10; add algorithm=fedgc for FedGC
defaults:
  - override /algorithm: simclr
  - override /data: cifar10
  - override /partition: dirichlet
  - override /model: resnet18
  - override /task: simclr

rounds: 100
data:
  normalize: true
partition:
  clients: 5
  alpha: 0.1
local:
  epochs: 10
  batch_size: 512
  lr: 0.03
  momentum: 0.9
  weight_decay: 0.0001
eval:
  every: 5
probe:
  augment: [crop, flip]
  standardize: false
