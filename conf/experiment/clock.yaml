# @package _global_
# FedAvg on digits, with slow and absent clients, a deadline and over-selection; needs no download
defaults:
  - override /algorithm: fedavg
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
  availability: 0.5
  period: 10.0
  client_dropout: 0.1
  deadline: 2.0
  over_selection: 0.3
