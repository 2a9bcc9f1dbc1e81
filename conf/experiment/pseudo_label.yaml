# @package _global_
# Digits with labels on 4% of the rows; needs no download
defaults:
  - override /algorithm: pseudo_label

rounds: 100
partition:
  clients: 10
  unlabelled: 0.96
algorithm:
  threshold: 0.7
local:
  epochs: 2
  batch_size: 10
  lr: 0.5
