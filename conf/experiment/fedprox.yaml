# @package _global_
# FedProx on label-skewed handwritten digits, with half of each cohort straggling; needs no download
defaults:
  - override /algorithm: fedprox
  - override /data: digits
  - override /partition: dirichlet
  - override /model: mlp

rounds: 100
clients_per_round: 20
algorithm:
  mu: 0.01
partition:
  clients: 50
  alpha: 0.3
local:
  epochs: 10
  batch_size: 10
  lr: 0.05
system:
  stragglers: 0.5
