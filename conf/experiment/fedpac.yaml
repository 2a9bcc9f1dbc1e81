# @package _global_
# FedPAC on handwritten digits, where each client has three dominant classes; needs no download
defaults:
  - override /algorithm: fedpac
  - override /data: digits
  - override /partition: dominant
  - override /model: mlp

rounds: 60
partition:
  clients: 20
  samples: 60
local:
  epochs: 5
  batch_size: 10
  lr: 0.05
  momentum: 0.5
