# @package _global_
# FedDCT on handwritten digits: a small Wide ResNet divided in four; needs no download
defaults:
  - override /algorithm: feddct
  - override /data: digits
  - override /partition: iid
  - override /model: wide_resnet
  - override /schedule: cosine

rounds: 6
algorithm:
  ramp: 3
model:
  depth: 10
  factor: 2
data:
  augment: [crop, mixup]
  crop_padding: 1
partition:
  clients: 8
local:
  lr: 0.1
  momentum: 0.9
  nesterov: true
  weight_decay: 0.0001
  decay_biases: false
