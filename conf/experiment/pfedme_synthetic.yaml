# @package _global_
# The pFedMe paper's settings for a linear model on its synthetic set; needs no download
defaults:
  - override /algorithm: pfedme
  - override /data: pfedme_synthetic
  - override /partition: natural
  - override /model: linear

rounds: 600
clients_per_round: 10
algorithm:
  mu: 20.0
local:
  steps: 20
  run_on: true
  batch_size: 20
  lr: 0.01
server:
  lr: 2.0
eval:
  every: 5
