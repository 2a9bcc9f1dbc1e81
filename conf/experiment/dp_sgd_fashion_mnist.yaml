# @package _global_
# Tramèr and Boneh's DP-SGD on Fashion-MNIST, as one client
defaults:
  - override /data: fashion_mnist
  - override /partition: iid
  - override /model: tanh_cnn
  - override /privacy: dp_sgd

# A round is one step, so the server's momentum is the optimiser's, and lasts through all 40 epochs.
rounds: 1160
partition:
  clients: 1
local:
  steps: 1
  batch_size: 2048
  lr: 4.0
server:
  momentum: 0.9
privacy:
  clip: 0.1
  noise_multiplier: 2.15
eval:
  every: 117
