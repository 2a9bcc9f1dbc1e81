# @package _global_
# The network and FedAvg settings of Reddi et al., on MNIST; the paper's data is EMNIST
defaults:
  - override /data: mnist
  - override /model: emnist_cnn

rounds: 1500
clients_per_round: 10
partition:
  clients: 300
local:
  epochs: 1
  batch_size: 20
  lr: 0.1
