# @package _global_
# Digits where every other client has 80% of its labels wrong; needs no download
defaults:
  - override /partition: iid

rounds: 40
partition:
  clients: 10
  label_noise: [0.0, 0.8]
  noise_kind: pairs
local:
  epochs: 2
  batch_size: 10
  lr: 0.1
