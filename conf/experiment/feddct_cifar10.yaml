# @package _global_
# The FedDCT authors' settings on CIFAR-10: WRN-16-8 divided in four
defaults:
  - override /algorithm: feddct
  - override /data: cifar10
  - override /partition: iid
  - override /model: wide_resnet
  - override /schedule: cosine

rounds: 300
data:
  normalize: true
  augment: [crop, flip, erase, mixup]
partition:
  clients: 20
schedule:
  warmup: 19
  floor: 0.0001
local:
  batch_size: 128
  lr: 0.1
  momentum: 0.9
  nesterov: true
  weight_decay: 0.0001
  decay_biases: false
