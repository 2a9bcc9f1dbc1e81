# @package _global_
# The Ascend model zoo's CTPN on ICDAR 2013: give data.path; meant for 8 devices
defaults:
  - override /algorithm: centralized
  - override /data: icdar
  - override /model: ctpn
  - override /task: text_detection
  - override /schedule: cosine

rounds: 200
data:
  augment: [scale, flip]
partition:
  clients: 8
model:
  backbone: resnet34
  pretrained: timm/resnet34.tv_in1k
task:
  recipe: ascend
  side_weight: 0.0
schedule:
  warmup: 5
local:
  batch_size: 8
  optimizer: adamw
  lr: 0.0003
  weight_decay: 0.0001
eval:
  every: 10
