# @package _global_
# Secure sums over 8 neighbours, which fail in some rounds as clients drop out; needs no download
defaults:
  - override /aggregator: secure_sum

rounds: 40
partition:
  clients: 20
aggregator:
  neighbours: 8
system:
  client_dropout: 0.25
local:
  epochs: 2
  batch_size: 10
  lr: 0.1
