# @package _global_
# Asynchronous training on digits, with clients of uneven speed; needs no download
defaults:
  - override /algorithm: fedbuff
  - override /partition: dirichlet

rounds: 100
clients_per_round: 20
partition:
  clients: 100
  alpha: 0.5
local:
  epochs: 5
  batch_size: 10
system:
  speed_spread: 1.0
  bandwidth_spread: 1.0
