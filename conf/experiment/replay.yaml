# @package _global_
# The same stages, with a memory of 20 rows for each client; needs no download
defaults:
  - override /stream: classes
  - override /algorithm: replay

rounds: 50
partition:
  clients: 10
local:
  epochs: 2
  batch_size: 10
  lr: 0.1
