# @package _global_
# Adam on the server, on label-skewed digits, or add server=yogi or adagrad; needs no download
defaults:
  - override /algorithm: fedavg
  - override /partition: dirichlet
  - override /server: adam

rounds: 60
clients_per_round: 10
partition:
  clients: 50
  alpha: 0.1
local:
  epochs: 5
  batch_size: 10
