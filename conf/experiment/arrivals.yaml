# @package _global_
# Each client's digits arrive in ten parts, of which it keeps the last two; needs no download
defaults:
  - override /stream: time

rounds: 40
partition:
  clients: 10
stream:
  stages: 10
  window: 2
local:
  epochs: 2
  batch_size: 10
  lr: 0.1
