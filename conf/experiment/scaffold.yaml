# @package _global_
# SCAFFOLD on label-skewed digits, or add algorithm=fednova, feddyn or moon; needs no download
defaults:
  - override /algorithm: scaffold
  - override /partition: dirichlet

rounds: 60
clients_per_round: 10
partition:
  clients: 50
  alpha: 0.1
local:
  epochs: 5
  batch_size: 10
