# @package _global_
# A lower bound on a run's epsilon, beside the accountant's; needs no download
defaults:
  - override /privacy: gaussian

rounds: 50
clients_per_round: 20
model:
  hidden: [256]
local:
  lr: 0.1
privacy:
  noise_multiplier: 1.0
  canaries: 1000
