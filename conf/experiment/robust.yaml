# @package _global_
# The median on IID digits, where a fifth of the clients send -10 times their update; needs no download
defaults:
  - override /algorithm: fedavg
  - override /aggregator: median
  - override /attack: sign_flip

rounds: 50
partition:
  clients: 20
local:
  epochs: 2
  batch_size: 10
attack:
  fraction: 0.2
  scale: 10.0
