# @package _global_
# Half the clients swap two pairs of digits at round 21; needs no download
defaults:
  - override /stream: labels

rounds: 40
partition:
  clients: 10
stream:
  rounds: [21]
  pairs: [[0, 1], [2, 3]]
local:
  epochs: 2
  batch_size: 10
  lr: 0.1
