# @package _global_
# Clients of eight digits, which the model learns by heart, for fedstack audit; needs no download
defaults:
  - override /partition: iid

rounds: 300
data:
  test_fraction: 0.95
partition:
  clients: 11
local:
  epochs: 2
  batch_size: 10
  lr: 0.3
