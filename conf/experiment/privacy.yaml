# @package _global_
# Client-level differential privacy on digits, with a client for each sample or two; needs no download
defaults:
  - override /algorithm: fedavg
  - override /privacy: gaussian
  - override /model: linear

rounds: 100
clients_per_round: 100
partition:
  clients: 1000
local:
  lr: 1.0
privacy:
  clip: 1.0
  noise_multiplier: 1.5
