# @package _global_
# A small CTPN on rendered scenes, trained by 4 clients; needs no download
defaults:
  - override /algorithm: fedavg
  - override /data: rendered_text
  - override /model: ctpn
  - override /schedule: cosine

rounds: 20
data:
  augment: [flip]
partition:
  clients: 4
model:
  max_pool: true
  width: 16
  hidden: 32
schedule:
  warmup: 1
local:
  batch_size: 8
  optimizer: adamw
  lr: 0.003
  weight_decay: 0.0001
eval:
  every: 4
