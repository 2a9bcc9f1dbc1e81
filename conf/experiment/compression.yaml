# @package _global_
# Top-k updates with error feedback, on label-skewed digits, or add compression=qsgd; needs no download
defaults:
  - override /algorithm: fedavg
  - override /partition: dirichlet
  - override /compression: topk

rounds: 60
clients_per_round: 10
partition:
  clients: 50
  alpha: 0.1
local:
  epochs: 5
  batch_size: 10
compression:
  fraction: 0.05
