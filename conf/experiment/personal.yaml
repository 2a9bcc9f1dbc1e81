# @package _global_
# Clients with few classes, for fedala, fedrod, apfl and lg_fedavg; needs no download
defaults:
  - override /algorithm: fedala
  - override /partition: dirichlet

rounds: 20
partition:
  clients: 20
  alpha: 0.1
  min_size: 20
local:
  batch_size: 10
