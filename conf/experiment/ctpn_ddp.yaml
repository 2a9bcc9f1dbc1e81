# @package _global_
# A small CTPN on rendered scenes, trained centrally under DDP; needs no download
defaults:
  - override /algorithm: centralized
  - override /data: rendered_text
  - override /model: ctpn
  - override /schedule: cosine

rounds: 12
data:
  augment: [flip]
partition:
  clients: 8
model:
  max_pool: true
  width: 16
  hidden: 32
schedule:
  warmup: 1
local:
  batch_size: 16
  optimizer: adamw
  lr: 0.003
  weight_decay: 0.0001
eval:
  every: 4
