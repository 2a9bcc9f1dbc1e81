# @package _global_
# The FedProx paper's settings on Synthetic(1, 1), with 90% stragglers; needs no download
defaults:
  - override /algorithm: fedprox
  - override /data: synthetic
  - override /partition: natural
  - override /model: linear

rounds: 200
clients_per_round: 10
data:
  # Client sizes have a heavy tail. This is the first seed whose total is within a tenth of the authors' set's.
  seed: 3
algorithm:
  mu: 1.0
local:
  epochs: 20
  batch_size: 10
  lr: 0.01
system:
  stragglers: 0.9
