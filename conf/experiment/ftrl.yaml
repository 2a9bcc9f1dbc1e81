# @package _global_
# Client-level privacy by correlated noise; needs no download
defaults:
  - override /privacy: ftrl
  - override /model: linear

rounds: 100
clients_per_round: 100
partition:
  clients: 1000
local:
  lr: 1.0
privacy:
  epsilon: 8.0
