# @package _global_
# HeteroFL on MNIST as in Flower's baseline, with two widths that are drawn anew each round
defaults:
  - override /algorithm: heterofl
  - override /data: mnist
  - override /partition: iid
  - override /model: heterofl_cnn
  - override /schedule: step

rounds: 200
clients_per_round: 10
data:
  normalize: true
partition:
  clients: 100
model:
  width: 8
algorithm:
  widths: [1, 0.5]
  redraw: true
  label_mask: true
local:
  epochs: 5
  batch_size: 10
  lr: 0.01
  momentum: 0.9
  weight_decay: 5.0e-4
  clip: 1.0
schedule:
  every: 100
eval:
  every: 50
