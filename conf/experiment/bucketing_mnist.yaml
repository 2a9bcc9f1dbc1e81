# @package _global_
# The bucketing paper's 20 honest clients on label-sorted MNIST, and 5 who mimic one of them
defaults:
  - override /data: mnist
  - override /partition: shards
  - override /model: bucketing_cnn
  - override /attack: mimic
  - override /aggregator: centered_clipping

rounds: 600
data:
  normalize: true
partition:
  clients: 20
  per_client: 1
attack:
  fraction: 0.2
  outsiders: true
aggregator:
  radius: 0.1  # The paper's 10 is for gradients, and an update is 0.01 times one.
  bucketing: 2
local:
  steps: 1
  run_on: true
  batch_size: 32
  lr: 0.01
eval:
  every: 30
