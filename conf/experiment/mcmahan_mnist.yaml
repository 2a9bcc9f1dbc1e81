# @package _global_
# The FedAvg paper's 2NN on MNIST, until it reaches 97%
defaults:
  - override /data: mnist
  - override /partition: iid

rounds: 3000
clients_per_round: 10
partition:
  clients: 100
model:
  hidden: [200, 200]
local:
  batch_size: 10
  lr: 0.1
early_stop:
  metric: test/accuracy
  target: 0.97
