# @package _global_
# Digits in five stages of two classes, of which FedAvg forgets the earlier ones; needs no download
defaults:
  - override /stream: classes

rounds: 50
partition:
  clients: 10
local:
  epochs: 2
  batch_size: 10
  lr: 0.1
